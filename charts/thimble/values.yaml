image:
  # Where the image that the Dockerfile builds has been pushed.
  registry: registry.example.com
  repository: thimble
  # Default: the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, which must be in this namespace and in each sandbox namespace.
  pullSecrets: []

sandboxes:
  # Thimble has rights over pods in these namespaces alone. The first is the default.
  namespaces: [thimble-sandboxes]
  # If false, make them yourself, with a Pod Security label.
  createNamespaces: true
  # Templates with `root: true` need baseline.
  podSecurity: restricted
  # A backstop for each namespace, behind the tenants' own quotas. null makes none.
  resourceQuota:
    pods: "2000"
    persistentvolumeclaims: "2000"
  # The runtime classes under which a template may run as root.
  sandboxedRuntimeClasses: [gvisor, kata, kata-qemu, kata-clh, kata-fc]
  # How long a call waits for a node with room for its sandbox, which an autoscaler may be starting.
  schedulingTimeout: 3m
  # Requests all of each sandbox's disk limit. Needed where limits are cut to requests, as on GKE Autopilot.
  reserveDisk: false

# The cluster's pod, Service and node ranges. No egress rule opens them by being wider. Private ranges are protected as
# a whole even if this is empty, so it is needed when the cluster uses public ranges or a template grants a private one.
clusterCidrs: []

# Runs commands in pods that were never seen to be isolated. Only for a throwaway cluster that ignores NetworkPolicy.
allowUnisolatedSandboxes: false
# Runs commands in pods that can reach their own node, if they are otherwise isolated. Some network plugins, such as
# EKS's, always allow that. Sandboxes can then connect to the kubelet, and to all else that listens on their node.
allowNodeAccess: false

# Lets Thimble's pods use OpenShift's security context constraint nonroot-v2. Default: if the cluster is OpenShift.
openshift: null

# The tenant `demo`, with the service accounts thimble-demo (agent) and thimble-demo-approver (approver and auditor).
demoTenant:
  enabled: true
  templates: [default]
  quota: {sessions: 20}

# The template `default` in the first sandbox namespace. `spec` is that of a SandboxTemplate.
defaultTemplate:
  enabled: true
  spec:
    image: python:3.13
    policy: coding
    warm: 2

storage:
  # Used unless a bucket is named. It allows one gateway replica, and an uninstall keeps it.
  volume:
    size: 20Gi
    storageClassName: ""
    existingClaim: ""
  s3:
    bucket: ""
    prefix: ""
    region: ""
    # For a store other than AWS.
    endpoint: ""
    # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, the pod's workload identity is used.
    secretName: ""
    # More CAs to trust, in PEM.
    ca: ""
    # Sends a SHA-256 checksum with each upload. A bucket with Object Lock needs it, and some stores refuse it.
    checksums: false
  retention:
    audit: 365d
    # Empty keeps snapshots until they are deleted.
    snapshots: ""
  # While the store is away, audit records wait in a spool. Work is refused once it has this size.
  spoolLimit: 512Mi

tls:
  # More names and addresses for the gateway's certificate.
  extraNames: []
  # How long the operator's certificates last. Each is renewed after two thirds of it.
  lifetime: 90d
  # A Secret of your own with tls.crt, tls.key and, if clients need it, ca.crt. Put its first name in extraNames.
  existingSecret: ""
  # Or have cert-manager issue it: {name: ..., kind: ClusterIssuer}.
  certManagerIssuer: {}

oidc:
  # Each: {name, url, audience (one or a list; default: thimble), audienceClaim (default: aud), groupsClaim (default:
  # groups), jwksUrl (default: by discovery), ca (PEM)}. Several may have the same url.
  issuers: []

approvals:
  webhook:
    url: ""
    # A Secret whose `key` signs each announcement.
    secretName: ""
    # More CAs to trust, in PEM.
    ca: ""

tracing:
  # An OTLP gRPC endpoint, such as http://collector.monitoring:4317.
  otlpEndpoint: ""

monitoring:
  # Who may read the metrics, which name tenants. Each is a peer of a NetworkPolicy, such as
  # {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}. Default: no pod.
  allowFrom: []
  # These two need the Prometheus Operator.
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For those three.
  labels: {}

# A filter such as info, or info,thimble=debug.
logLevel: info

operator:
  replicas: 2
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  # Default: prefer different nodes.
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  serviceAccountAnnotations: {}

gateway:
  replicas: 1
  service:
    # A NodePort or LoadBalancer keeps clients' addresses, so it answers only on nodes that run a gateway.
    type: ClusterIP
    port: 443
    nodePort: null
    annotations: {}
  # Ranges outside the cluster that may call the API. Pods may, but for those in the sandbox namespaces.
  # Default: none with a ClusterIP, and every address but clusterCidrs with another type of Service.
  allowFrom: []
  # A request that has an Origin header, as a web page's does, is refused unless it is one of these.
  allowedOrigins: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  serviceAccountAnnotations: {}

egress:
  replicas: 2
  # Sandboxes have this address as their name server, so a live one cannot follow a change. Empty takes any.
  clusterIP: ""
  # For each session, on each replica.
  maxConnections: 256
  # More CAs for the servers whose TLS the proxy ends, in PEM.
  extraCa: ""
  upstreamProxy:
    # http://HOST:PORT, or a Secret whose `url` has credentials in it.
    url: ""
    secretName: ""
    # Hosts to reach directly, exact or *.suffix.
    bypass: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  serviceAccountAnnotations: {}
