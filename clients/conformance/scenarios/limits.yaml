- name: a limit charges, peeks and denies
  steps:
    - {do: limit, key: ada, limit: 5, cost: 3, gives: {allowed: true, remaining: 2}}
    - {do: limit, key: ada, limit: 5, peek: true, gives: {allowed: true, remaining: 2}}
    - {do: limit, key: ada, limit: 5, cost: 3, gives: {allowed: false, remaining: 2}}
    - {do: limit, key: ada, limit: 5, gives: {allowed: true, remaining: 1}}

- name: a reservation is settled at its true cost, and a denied one has nothing to settle
  steps:
    - {do: reserve, key: ada, limit: 100, cost: 60, settle: 10, gives: {allowed: true, settled: true}}
    - {do: reserve, key: ada, limit: 100, cost: 60, settle: 0, gives: {allowed: true, settled: true}}
    - {do: reserve, key: ada, limit: 100, cost: 95, settle: 1, gives: {allowed: false, settled: false}}
    - {do: limit, key: ada, limit: 100, peek: true, gives: {allowed: true, remaining: 90}}

- name: a policy counts each subkey
  server: with policies
  steps:
    - {do: limit, key: acme, policy: free, subkey: ada, gives: {allowed: true, remaining: 1}}
    - {do: reserve, key: acme, policy: free, subkey: bob, cost: 2, settle: 1, gives: {allowed: true, settled: true}}
    - {do: limit, key: acme, policy: free, subkey: bob, gives: {allowed: true, remaining: 0}}
    - {do: limit, key: acme, policy: gold, fails: UNKNOWN_POLICY}

- name: the caller chooses the decision for when there is no answer
  steps:
    - {do: limit, key: "", limit: 5, fallback: allow, fails: INVALID_FIELD}
    - {stage: hold_answers}
    - {do: limit, key: ada, limit: 5, timeout: 100, fails: DEADLINE_EXCEEDED}
    - {do: limit, key: ada, limit: 5, timeout: 100, fallback: allow, gives: {allowed: true, remaining: null}}
    - {stage: pass_answers}
    - {stage: stop_server}
    - together:
        - {do: limit, key: ada, limit: 5, fallback: allow, gives: {allowed: true, remaining: null}}
        - {do: limit, key: ada, limit: 5, fallback: deny, gives: {allowed: false, remaining: null}}
