- name: a lock is held by one at a time, with a rising fence
  steps:
    - {do: lock, key: job, ttl: 600000, as: first}
    - {running: first}
    - {do: lock, key: job, fails: LOCK_BUSY}
    - {do: lock, key: job, ttl: 600000, wait: 30000, as: second}
    - {resume: first}
    - {end_of: first}
    - {running: second}
    - {resume: second}
    - {end_of: second}

- name: a semaphore has several places, and a cancelled holder gives its own back
  steps:
    - {do: lock, key: pool, ttl: 600000, limit: 2, as: first}
    - {running: first}
    - {do: lock, key: pool, ttl: 600000, limit: 2, as: second}
    - {running: second}
    - {do: lock, key: pool, limit: 2, fails: LOCK_BUSY}
    - {cancel: first}
    - {end_of: first, fails: CANCELLED}
    - {do: lock, key: pool, ttl: 600000, limit: 2, wait: 30000, as: third}
    - {running: third}
    - {resume: second}
    - {resume: third}
    - {end_of: second}
    - {end_of: third}

- name: a lock renews itself
  steps:
    - {do: lock, key: job, ttl: 4000, as: holder}
    - {running: holder}
    - {do: lock, key: job, wait: 4500, fails: LOCK_BUSY}
    - {resume: holder}
    - {end_of: holder}

- name: a grant whose answer is lost still reaches its holder
  steps:
    - {do: get, key: a}
    - {stage: lose_next_answer}
    - {do: lock, key: job, ttl: 600000, as: holder}
    - {running: holder}
    - {stage: check_answer_lost}
    - {resume: holder}
    - {end_of: holder}

- name: a holder hears that its lock is gone
  steps:
    - {do: lock, key: job, ttl: 4000, as: holder}
    - {running: holder}
    - {stage: lose_data}
    - {end_of: holder, fails: LOCK_LOST}

- name: a holder that cannot reach the server gives up by itself
  steps:
    - {do: lock, key: job, ttl: 4000, as: holder}
    - {running: holder}
    - {stage: stop_server}
    - {end_of: holder, fails: LOCK_LOST}
