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
        expr: count by (job) (max by (job, backend) (tallybox_backend_active) == 1) > 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Replicas count on different backends, so counters and limits may diverge.

      - alert: TallyboxCallsFailing
        expr: |
          sum by (job) (rate(tallybox_errors_total{code=~"UNAVAILABLE|UNKNOWN|DEADLINE_EXCEEDED"}[5m]))
            / sum by (job) (rate(tallybox_calls_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail through no fault of the caller."

      - alert: TallyboxRedisOutOfMemory
        expr: sum by (job) (rate(tallybox_errors_total{reason="REDIS_OUT_OF_MEMORY"}[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: Redis is out of memory, and refuses writes.

      - alert: TallyboxOverloaded
        expr: |
          sum by (job, instance) (rate(tallybox_errors_total{reason="OVERLOADED"}[5m])) > 0
            or sum by (job, instance) (rate(tallybox_refused_connections_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses work. Add replicas, or raise the limit that the refusals name."

      - alert: TallyboxRedisSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(tallybox_redis_duration_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One trip to Redis in a hundred takes {{ $value | humanizeDuration }} or more."

      - alert: TallyboxReloadFailed
        expr: increase(tallybox_reload_failures_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a changed file and keeps the old one. Its log says why."
