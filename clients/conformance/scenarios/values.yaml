- name: a value is stored in its namespace, read and deleted
  steps:
    - {do: get, key: greeting, gives: null}
    - {do: set, key: greeting, value: hello}
    - {stage: check_stored, key: greeting, text: hello}
    - {do: get, key: greeting, gives: hello}
    - {do: delete, keys: [greeting, absent], gives: 1}
    - {do: get, key: greeting, gives: null}

- name: several keys are written and read at once, and an empty value is a hit
  steps:
    - {do: set_many, values: {a: "1", b: ""}, ttl: 600000}
    - {do: get_many, keys: [a, absent, b], gives: {a: "1", b: ""}}
    - {do: ttl, key: b, gives: {between: [500000, 600000]}}
    - {do: get_many, keys: [], gives: {}}

- name: a TTL is told, changed and cleared
  steps:
    - {do: ttl, key: a, gives: null}
    - {do: expire, key: a, ttl: 600000, gives: false}
    - {do: set, key: a, value: x}
    - {do: ttl, key: a, gives: forever}
    - {do: expire, key: a, ttl: 600000, gives: true}
    - {do: ttl, key: a, gives: {between: [500000, 600000]}}
    - {do: expire, key: a, ttl: forever, gives: true}
    - {do: ttl, key: a, gives: forever}

- name: a counter goes both ways, and is a typed integer too
  steps:
    - {do: incr, key: n, gives: 1}
    - {do: incr, key: n, by: -5, gives: -4}
    - {do: incr, key: n, by: 0, gives: -4}
    - {do: get, type: integer, key: n, gives: -4}

- name: an entry of another type reads as a miss, and is removed
  steps:
    - {do: set, key: a, value: not a record}
    - {do: get, type: record, key: a, gives: null}
    - {do: get, key: a, gives: null}
    - {do: set, key: b, value: '"1"'}
    - {do: get, type: integer, key: b, gives: null}

- name: a failure has a reason
  steps:
    - {do: set, key: a, value: text}
    - {do: incr, key: a, fails: NOT_AN_INTEGER}
    - {do: zincr_by, key: a, fails: WRONG_TYPE}
    - {do: get, key: "", fails: INVALID_FIELD}

- name: TLS and a token get a client in
  server: secure
  steps:
    - {do: incr, key: n, gives: 1}
    - together: [{do: get, key: n, gives: "1", times: 20}]

- name: a wrong token is refused
  server: secure
  client: {token: a-token-that-the-server-does-not-know}
  steps:
    - together: [{do: get, key: a, fails: INVALID_CREDENTIAL, times: 20}]
