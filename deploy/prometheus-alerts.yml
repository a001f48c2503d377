groups:
  - name: tallybox
    rules:
      - alert: TallyboxHasNoRedis
        expr: max by (job, instance) (tallybox_backend_healthy) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} reaches no backend that takes writes."

      - alert: TallyboxBackendUnhealthy
        expr: min by (job, backend) (tallybox_backend_healthy) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Backend {{ $labels.backend }} fails its health checks. `tb status` says why."

      - alert: TallyboxReplicasUseDifferentBackends
        expr: max by (job, backend) (tallybox_backend_active) != min by (job, backend) (tallybox_backend_active)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Only some replicas use {{ $labels.backend }}, so counters and limits may diverge."

      - alert: TallyboxPrimaryLostItsReplicas
        expr: |
          min by (job, backend) (tallybox_backend_confirming_replicas) == 0
            and max by (job, backend) (max_over_time(tallybox_backend_confirming_replicas[1d])) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No replica confirms the writes to {{ $labels.backend }}, so a failover would lose them."

      - alert: TallyboxRedisEvicts
        expr: max by (job, backend) (tallybox_backend_evicts) == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.backend }} evicts keys when it is full, so it may drop counters, limits and locks."

      - alert: TallyboxCallsFailing
        expr: |
          sum by (job) (rate(tallybox_errors_total{code=~"UNAVAILABLE|UNKNOWN|DEADLINE_EXCEEDED"}[5m]))
            / sum by (job) (rate(tallybox_calls_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail through no fault of the caller."

      - alert: TallyboxRedisOutOfMemory
        # A series begins with its first error, and rate() does not see that one.
        expr: |
          sum by (job) (rate(tallybox_errors_total{reason="REDIS_OUT_OF_MEMORY"}[5m])) > 0
            or sum by (job) (
              tallybox_errors_total{reason="REDIS_OUT_OF_MEMORY"} unless tallybox_errors_total offset 5m
            )
        labels: { severity: critical }
        annotations:
          summary: Redis is out of memory, and refuses writes.

      - alert: TallyboxOverloaded
        expr: sum by (job, client) (rate(tallybox_errors_total{reason="OVERLOADED"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Calls of the client {{ $labels.client }} are refused. `tb top` names the busiest keys."

      - alert: TallyboxRefusesConnections
        expr: rate(tallybox_refused_connections_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is at max_connections. Add replicas, or raise it."

      - alert: TallyboxRedisSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(tallybox_redis_duration_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One round trip to Redis in a hundred takes {{ $value | humanizeDuration }} or more."

      - alert: TallyboxReloadFailed
        expr: increase(tallybox_reload_failures_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a changed file and keeps the old one. Its log says why."
