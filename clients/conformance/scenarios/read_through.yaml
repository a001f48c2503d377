# A loader runs until it is resumed, so a load that ends without that has not run its loader.

- name: one caller loads a miss, and the others get its value
  steps:
    - {do: load, key: a, ttl: 600000, as: loader}
    - {running: loader, keys: [a]}
    - {do: load, key: a, as: waiter}
    - {do: load, key: a, wait: 100, fails: DEADLINE_EXCEEDED}
    - {resume: loader, values: {a: loaded}}
    - {end_of: loader, gives: loaded}
    - {end_of: waiter, gives: loaded}
    - {do: load, key: a, gives: loaded}
    - {do: ttl, key: a, gives: {between: [500000, 600000]}}

- name: a cancelled loader hands over at once
  steps:
    - {do: load, key: a, lease_ttl: 600000, as: first}
    - {running: first, keys: [a]}
    - {do: load, key: a, as: second}
    - {cancel: first}
    - {end_of: first, fails: CANCELLED}
    - {running: second, keys: [a]}
    - {resume: second, values: {a: second}}
    - {end_of: second, gives: second}

- name: a loader's failure is shared, even with a long message
  steps:
    - {do: load, key: a, failure_ttl: 600000, as: loader}
    - {running: loader, keys: [a]}
    - {do: load, key: a, as: waiter}
    - {resume: loader, error: true}
    - {end_of: loader, fails: LOADER}
    - {end_of: waiter, fails: LOAD_FAILED}
    - {do: load, key: a, fails: LOAD_FAILED}

- name: a slow loader keeps its lease
  steps:
    - {do: load, key: a, lease_ttl: 4000, as: slow}
    - {running: slow, keys: [a]}
    - {do: load, key: a, wait: 4500, fails: DEADLINE_EXCEEDED}
    - {resume: slow, values: {a: late}}
    - {end_of: slow, gives: late}
    - {do: get, key: a, gives: late}

- name: what was loaded before a delete is returned and not stored
  steps:
    - {do: load, key: a, as: loader}
    - {running: loader, keys: [a]}
    - {do: delete, keys: [a]}
    - {resume: loader, values: {a: old}}
    - {end_of: loader, gives: old}
    - {do: get, key: a, gives: null}

- name: a loaded value is returned although the server has gone
  steps:
    - {do: load, key: a, as: loader}
    - {running: loader, keys: [a]}
    - {stage: stop_server}
    - {resume: loader, values: {a: loaded}}
    - {end_of: loader, gives: loaded}

- name: an entry that does not decode is loaded anew
  steps:
    - {do: set, type: bytes, key: a, value: /w==}
    - {do: load, key: a, refresh_before: 1000, as: loader}
    - {running: loader, keys: [a]}
    - {resume: loader, values: {a: text}}
    - {end_of: loader, gives: text}
    - {do: get, key: a, gives: text}

- name: a stale value is served while it is refreshed
  needs: [background refresh]
  steps:
    - {do: set, key: a, value: stale, ttl: 300000}
    - {do: load, key: a, ttl: 900000, refresh_before: 600000, as: refresher}
    - {end_of: refresher, gives: stale}
    - {running: refresher, keys: [a]}
    - {do: load, key: a, ttl: 900000, refresh_before: 600000, gives: stale}
    - {resume: refresher, values: {a: fresh}}
    - {do: get, key: a, gives: fresh, eventually: true}

- name: a caller of many keys loads its own before it waits for others
  steps:
    - {do: set, key: hit, value: cached}
    - {do: load_many, keys: [a, b], as: first}
    - {running: first, keys: [a, b]}
    - {do: load_many, keys: [hit, b, c, a], as: second}
    - {running: second, keys: [c]}
    - {resume: second, values: {c: "3"}}
    - {do: get, key: c, gives: "3", eventually: true}
    - {resume: first, values: {a: "1", b: "2"}}
    - {end_of: first, gives: {a: "1", b: "2"}}
    - {end_of: second, gives: {hit: cached, a: "1", b: "2", c: "3"}}

- name: a key that the loader leaves out is left out, and free to load
  needs: [absent keys]
  steps:
    - {do: load_many, keys: [a, a, none], lease_ttl: 600000, as: first}
    - {running: first, keys: [a, none]}
    - {resume: first, values: {a: "1", unasked: x}}
    - {end_of: first, gives: {a: "1"}}
    - {do: load, key: none, as: second}
    - {running: second, keys: [none]}
    - {cancel: second}
    - {end_of: second, fails: CANCELLED}

- name: invalidating a tag removes its entries
  steps:
    - {do: load_many, keys: [a, b], ttl: 600000, tags: [shop], as: loader}
    - {running: loader, keys: [a, b]}
    - {resume: loader, values: {a: "1", b: "2"}}
    - {end_of: loader, gives: {a: "1", b: "2"}}
    - {do: load, key: a, ttl: 600000, tags: [shop], gives: "1"}
    - {do: invalidate, tags: [shop], gives: 2}
    - {do: get_many, keys: [a, b], gives: {}}
