# Prometheus alert rules for Thimble. They depend on no job name, so any way of scraping will do.
groups:
  - name: thimble
    rules:
      - alert: ThimbleSandboxNotIsolated
        expr: sum(thimble_unisolated_pods) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Sandboxes reach what their NetworkPolicy forbids, so they get no commands. Run thimble doctor.
      - alert: ThimbleNoLeader
        expr: absent(thimble_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator leads, so no session starts or ends.
      - alert: ThimbleGatewayDown
        expr: absent(thimble_commands_total)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway is running, so the API is down.
      - alert: ThimbleEgressDown
        expr: absent(thimble_egress_bytes_total)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No egress proxy is running, so sandboxes resolve no names and new pods cannot be checked.
      - alert: ThimbleAuditLagging
        expr: max(thimble_audit_lag_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Audit records are not reaching the store. Work is refused once the spool is full.
      - alert: ThimbleAuditRecordsDropped
        expr: sum by (destination) (increase(thimble_audit_dropped_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Audit records were dropped on their way to: {{ $labels.destination }}."
      - alert: ThimbleCertificateExpiring
        expr: max(thimble_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A certificate expires within a week, and the operator has not renewed it.
      - alert: ThimbleReconcilesFailing
        expr: >-
          sum by (kind) (rate(thimble_reconciles_total{outcome="error"}[5m]))
          / sum by (kind) (rate(thimble_reconciles_total[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of {{ $labels.kind }} reconciles fail. See the operator's log.
      - alert: ThimbleWatchesFailing
        expr: sum(rate(thimble_watch_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Watches of the API server keep failing, so changes to policies and tenants may not be in force.
      - alert: ThimbleSessionsSlowToStart
        expr: histogram_quantile(0.9, sum by (le) (rate(thimble_session_ready_seconds_bucket[10m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One session in ten waits over a minute for its pod.
      - alert: ThimbleSavesFailing
        expr: sum(rate(thimble_saves_total{outcome="error"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sessions' files keep failing to be saved, and would be lost with their pods.
      - alert: ThimbleQuotaNearlyFull
        expr: max by (tenant) (thimble_quota_used_ratio) > 0.9
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The tenant {{ $labels.tenant }} uses over 90% of a quota.
      - alert: ThimbleAgentsPaused
        expr: sum(rate(thimble_refusals_total{reason="BREAKER_OPEN"}[5m])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: An agent keeps calling while the circuit breaker has paused it.
      - alert: ThimbleApprovalsWaiting
        expr: sum(thimble_approvals_waiting) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The queue of approvals has not been empty for an hour.
