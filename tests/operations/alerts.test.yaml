# For `promtool test rules`. Each alert is quiet at one time and fires at another.
rule_files: [../../charts/thimble/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: pods stay unisolated
    interval: 1m
    input_series:
      - {series: 'thimble_unisolated_pods', values: 0x4 2x10}
    alert_rule_test:
      - {alertname: ThimbleSandboxNotIsolated, eval_time: 4m, exp_alerts: []}
      - alertname: ThimbleSandboxNotIsolated
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Sandboxes reach what their NetworkPolicy forbids, so they get no commands. Run thimble doctor.
  - name: only followers are left
    interval: 1m
    input_series:
      - {series: 'thimble_operator_leader{pod="a"}', values: 1x9 0x10}
      - {series: 'thimble_operator_leader{pod="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: ThimbleNoLeader, eval_time: 12m, exp_alerts: []}
      - alertname: ThimbleNoLeader
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No operator leads, so no session starts or ends.
  - name: the last gateway goes
    interval: 1m
    input_series:
      - {series: 'thimble_commands_total{outcome="ok"}', values: 0x9 stale}
    alert_rule_test:
      - {alertname: ThimbleGatewayDown, eval_time: 12m, exp_alerts: []}
      - alertname: ThimbleGatewayDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gateway is running, so the API is down.
  - name: the last proxy goes
    interval: 1m
    input_series:
      - {series: 'thimble_egress_bytes_total{direction="sent"}', values: 0x9 stale}
    alert_rule_test:
      - {alertname: ThimbleEgressDown, eval_time: 12m, exp_alerts: []}
      - alertname: ThimbleEgressDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No egress proxy is running, so sandboxes resolve no names and new pods cannot be checked.
  - name: the store is away
    interval: 1m
    input_series:
      - {series: 'thimble_audit_lag_seconds', values: 1x9 60+60x10}
    alert_rule_test:
      - {alertname: ThimbleAuditLagging, eval_time: 11m, exp_alerts: []}
      - alertname: ThimbleAuditLagging
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Audit records are not reaching the store. Work is refused once the spool is full.
  - name: one record is dropped
    interval: 1m
    input_series:
      - {series: 'thimble_audit_dropped_total{destination="spool"}', values: 0x9 1x5}
      - {series: 'thimble_audit_dropped_total{destination="stdout"}', values: 0x15}
    alert_rule_test:
      - {alertname: ThimbleAuditRecordsDropped, eval_time: 9m, exp_alerts: []}
      - alertname: ThimbleAuditRecordsDropped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, destination: spool}
            exp_annotations:
              summary: "Audit records were dropped on their way to: spool."
  - name: a week is left, whatever a former leader last said
    interval: 1m
    input_series:
      - {series: 'thimble_certificate_expiry_timestamp_seconds{pod="leader"}', values: 606600x60}
      - {series: 'thimble_certificate_expiry_timestamp_seconds{pod="former"}', values: 1000x60}
    alert_rule_test:
      - {alertname: ThimbleCertificateExpiring, eval_time: 30m, exp_alerts: []}
      - alertname: ThimbleCertificateExpiring
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A certificate expires within a week, and the operator has not renewed it.
  - name: half of one kind fail
    interval: 1m
    input_series:
      - {series: 'thimble_reconciles_total{kind="session",outcome="ok"}', values: 0+10x40}
      - {series: 'thimble_reconciles_total{kind="session",outcome="error"}', values: 0+1x19 20+10x20}
    alert_rule_test:
      - {alertname: ThimbleReconcilesFailing, eval_time: 20m, exp_alerts: []}
      - alertname: ThimbleReconcilesFailing
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning, kind: session}
            exp_annotations:
              summary: Over a fifth of session reconciles fail. See the operator's log.
  - name: watches fail for longer than a restart of the API server
    interval: 1m
    input_series:
      - {series: 'thimble_watch_errors_total{kind="Pod"}', values: 0x2 3x16 4+1x20}
    alert_rule_test:
      - {alertname: ThimbleWatchesFailing, eval_time: 15m, exp_alerts: []}
      - alertname: ThimbleWatchesFailing
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Watches of the API server keep failing, so changes to policies and tenants may not be in force.
  - name: starts turn slow
    interval: 1m
    input_series:
      - {series: 'thimble_session_ready_seconds_bucket{le="60"}', values: 0+10x19 190x20}
      - {series: 'thimble_session_ready_seconds_bucket{le="300"}', values: 0+10x40}
      - {series: 'thimble_session_ready_seconds_bucket{le="+Inf"}', values: 0+10x40}
    alert_rule_test:
      - {alertname: ThimbleSessionsSlowToStart, eval_time: 19m, exp_alerts: []}
      - alertname: ThimbleSessionsSlowToStart
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: One session in ten waits over a minute for its pod.
  - name: saves fail more than once
    interval: 1m
    input_series:
      - {series: 'thimble_saves_total{cause="Idle",outcome="error"}', values: 0x2 1x16 2+1x20}
    alert_rule_test:
      - {alertname: ThimbleSavesFailing, eval_time: 19m, exp_alerts: []}
      - alertname: ThimbleSavesFailing
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Sessions' files keep failing to be saved, and would be lost with their pods.
  - name: one tenant stays near its quota
    interval: 1m
    input_series:
      - {series: 'thimble_quota_used_ratio{tenant="a"}', values: 0.95x20}
      - {series: 'thimble_quota_used_ratio{tenant="b"}', values: 0.9x20}
    alert_rule_test:
      - {alertname: ThimbleQuotaNearlyFull, eval_time: 10m, exp_alerts: []}
      - alertname: ThimbleQuotaNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: info, tenant: a}
            exp_annotations:
              summary: The tenant a uses over 90% of a quota.
  - name: a paused agent keeps calling
    interval: 1m
    input_series:
      - {series: 'thimble_refusals_total{reason="BREAKER_OPEN"}', values: 0x19 1+1x20}
      - {series: 'thimble_refusals_total{reason="RATE_LIMITED"}', values: 0+5x40}
    alert_rule_test:
      - {alertname: ThimbleAgentsPaused, eval_time: 19m, exp_alerts: []}
      - alertname: ThimbleAgentsPaused
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: An agent keeps calling while the circuit breaker has paused it.
  - name: nobody decides
    interval: 1m
    input_series:
      - {series: 'thimble_approvals_waiting', values: 1x29 0 1x70}
    alert_rule_test:
      - {alertname: ThimbleApprovalsWaiting, eval_time: 65m, exp_alerts: []}
      - alertname: ThimbleApprovalsWaiting
        eval_time: 95m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: The queue of approvals has not been empty for an hour.
