- name: a read whose answer is lost is repeated
  steps:
    - {do: set, key: a, value: x}
    - {stage: lose_next_answer}
    - {do: get, key: a, gives: x}
    - {stage: check_answer_lost}

- name: counting calls whose answers are lost count once
  steps:
    - {do: incr, key: n, gives: 1}
    - {stage: lose_next_answer}
    - {do: incr, key: n, gives: 2}
    - {stage: check_answer_lost}
    - {stage: lose_next_answer}
    - {do: zincr_by, key: scores, gives: 1}
    - {stage: check_answer_lost}
    - {stage: lose_next_answer}
    - {do: limit, key: ada, limit: 5, gives: {allowed: true, remaining: 4}}
    - {stage: check_answer_lost}
    - {do: incr, key: n, gives: 3}

- name: a batch of increments whose answer is lost counts each once
  steps:
    - {do: incr, key: n, gives: 1}
    - {stage: lose_next_answer}
    - together: [{do: incr, key: n, times: 100}]
    - {stage: check_answer_lost}
    - {do: incr, key: n, gives: 102}

- name: any other write whose answer is lost is not repeated
  steps:
    - {do: set, key: a, value: x}
    - {stage: lose_next_answer}
    - {do: delete, keys: [a], fails: OUTCOME_UNKNOWN}

- name: an id that the client made up is kept only while it can retry
  steps:
    - {do: incr, key: n, gives: 1}
    - {stage: check_helper_keys_expire, besides: n, within: 600000}

- name: a call that never reached the server is safe to make again, and the client outlives a restart
  steps:
    - {do: incr, key: n, gives: 1}
    - {stage: stop_server}
    - {do: get, key: n, fails: UNAVAILABLE}
    - together:
        - {do: set, key: a, value: x, fails: UNAVAILABLE}
        - {do: incr, key: n, fails: UNAVAILABLE}
    - {stage: start_server}
    - {do: get, key: n, gives: "1", eventually: true}
    - {do: incr, key: n, gives: 2}

- name: a write that an overloaded server refuses is repeated after the pushback
  needs: [pushback]
  server: overloaded
  steps:
    - {do: set, key: a, value: x}
