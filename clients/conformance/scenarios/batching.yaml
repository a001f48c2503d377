- name: concurrent calls travel together, and each keeps its own answer or error
  steps:
    - {do: set_many, values: {a: first, b: second}}
    - together:
        - {do: incr, key: n, times: 150}
        - {do: incr, key: a, fails: NOT_AN_INTEGER, times: 10}
        - {do: get, key: a, gives: first, times: 10}
        - {do: get, key: "", fails: INVALID_FIELD, times: 10}
        - {do: get, key: b, gives: second, times: 10}
        - {do: zincr_by, key: scores, times: 150}
      batched: true
    - {do: incr, key: n, gives: 151}
    - {do: zincr_by, key: scores, gives: 151}

- name: a call's deadline is its own
  steps:
    - {do: set, key: a, value: x}
    - {stage: hold_answers}
    - together:
        - {do: incr, key: n, as: first}
        - {do: incr, key: m, timeout: 300, as: hurried}
        - {do: get, key: a, as: patient}
    - {end_of: hurried, fails: DEADLINE_EXCEEDED}
    - {stage: pass_answers}
    - {end_of: patient, gives: x}
    - {end_of: first, gives: 1}

- name: values that do not fit one reply together are still read
  steps:
    - {do: set, key: large, size: 1500000}
    - together: [{do: get, key: large, times: 6}]

- name: a server that takes few items in a batch still gets every call once
  server: few items
  steps:
    - together: [{do: incr, key: n, times: 50}]
    - {do: incr, key: n, gives: 51}

- name: a sampled call's trace reaches Redis from among other calls
  server: tracing
  steps:
    - together:
        - {do: incr, key: n, times: 20}
        - {do: incr, key: n, parent: &parent 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01}
        - {do: incr, key: n, times: 20}
    - {stage: check_traced_to_redis, parent: *parent}
