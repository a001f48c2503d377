# For `promtool test rules`.
rule_files: [../../deploy/prometheus-alerts.yml]
evaluation_interval: 1m

tests:
  - name: the first burst of an error fires, though its series is new
    interval: 1m
    input_series:
      - series: tallybox_errors_total{job="j", reason="REDIS_OUT_OF_MEMORY"}
        values: _x10 7x20
    alert_rule_test:
      - { eval_time: 5m, alertname: TallyboxRedisOutOfMemory }
      - eval_time: 11m
        alertname: TallyboxRedisOutOfMemory
        exp_alerts:
          - exp_labels: { job: j, severity: critical }
            exp_annotations: { summary: "Redis is out of memory, and refuses writes." }
      - { eval_time: 25m, alertname: TallyboxRedisOutOfMemory }

  - name: lasting refusals name their client
    interval: 1m
    input_series:
      - series: tallybox_errors_total{job="j", client="batch", reason="OVERLOADED"}
        values: 0+100x30
    alert_rule_test:
      - { eval_time: 5m, alertname: TallyboxOverloaded }
      - eval_time: 20m
        alertname: TallyboxOverloaded
        exp_alerts:
          - exp_labels: { job: j, client: batch, severity: warning }
            exp_annotations: { summary: "Calls of the client batch are refused. `tb top` names the busiest keys." }

  - name: a primary that never had a replica has lost none
    interval: 1m
    input_series:
      - series: tallybox_backend_confirming_replicas{job="j", backend="alone"}
        values: 0x30
      - series: tallybox_backend_confirming_replicas{job="j", backend="main"}
        values: 1x10 0x20
    alert_rule_test:
      - eval_time: 20m
        alertname: TallyboxPrimaryLostItsReplicas
        exp_alerts:
          - exp_labels: { job: j, backend: main, severity: critical }
            exp_annotations: { summary: "No replica confirms the writes to main, so a failover would lose them." }

  - name: two groups each have an active backend, and that is no disagreement
    interval: 1m
    input_series:
      - { series: 'tallybox_backend_active{job="j", instance="a", backend="counts"}', values: 1x30 }
      - { series: 'tallybox_backend_active{job="j", instance="a", backend="pages"}', values: 1x30 }
      - { series: 'tallybox_backend_active{job="j", instance="b", backend="counts"}', values: 1x10 0x20 }
      - { series: 'tallybox_backend_active{job="j", instance="b", backend="pages"}', values: 1x30 }
    alert_rule_test:
      - { eval_time: 9m, alertname: TallyboxReplicasUseDifferentBackends }
      - eval_time: 20m
        alertname: TallyboxReplicasUseDifferentBackends
        exp_alerts:
          - exp_labels: { job: j, backend: counts, severity: critical }
            exp_annotations: { summary: "Only some replicas use counts, so counters and limits may diverge." }
