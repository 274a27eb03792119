# Everything is allowed but for a few commands.
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata: {name: blocklist}
spec:
  default: allow
  shell: analyze
  rules:
    - {name: push, verdict: deny, match: ["git push ..."], exceptFlags: [--dry-run]}
    - {name: wipe, verdict: deny, match: ["rm -rf / ..."]}
    - {name: cluster, verdict: ask, match: ["kubectl delete ...", "terraform apply -auto-approve ..."]}
    - name: secrets
      verdict: deny
      match: ["cat ...", "grep ...", "cp ...", "rsync ...", "git grep ...", "rg ...", "du ..."]
      within: [/workspace/secrets]
