apiVersion: v2
name: thimble
description: Policy-checked sandboxes for agents, on Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
