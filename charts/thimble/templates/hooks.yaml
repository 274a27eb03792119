{{/*
Before an upgrade, running sandboxes are put to the new isolation check, and the definitions are updated, since Helm
never does that and the new chart's objects may need them.
Before an uninstall, every session is saved and every sandbox pod removed. Argo CD runs a pre-upgrade hook at the first
sync too, when its service account does not exist yet, and applies crds/ itself, so it is told to skip that one.
*/}}
{{- range $hook, $name := dict "pre-upgrade" "definitions" "pre-delete" "uninstall" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "thimble.metadata" (list $ (printf "thimble-%s" $name)) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hook }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    {{- if eq $name "definitions" }}
    argocd.argoproj.io/hook: Skip
    {{- end }}
spec:
  backoffLimit: 1
  {{- if eq $name "definitions" }}
  # A failed one stays for its log, but not for long: its labels upset the operator's disruption budget.
  ttlSecondsAfterFinished: 600
  {{- end }}
  template:
    {{- if eq $name "definitions" }}
    # Sandboxes admit no other pod's calls.
    metadata:
      labels: {{- include "thimble.selector" "operator" | nindent 8 }}
    {{- end }}
    spec:
      serviceAccountName: thimble-operator
      restartPolicy: Never
      {{- include "thimble.podSpec" (list $ $.Values.operator) | nindent 6 }}
          args:
            - {{ eq $name "definitions" | ternary "prepare-upgrade" "uninstall" }}
            {{- include "thimble.installFlags" $ | nindent 12 }}
            {{- if eq $name "definitions" }}
            {{- include "thimble.flags" (dict "allow-unisolated-sandboxes" $.Values.allowUnisolatedSandboxes "allow-node-access" $.Values.allowNodeAccess) | trim | nindent 12 }}
            {{- end }}
{{- end }}
