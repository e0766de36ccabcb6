openstack:
  # The Secret in kube-system that holds a clouds.yaml. The controller logs in with it.
  secretName: ""
  # The cloud in that file. You need not name it if the file has only one.
  cloud: ""
  cloudsKey: clouds.yaml
  # The key of a private CA's certificate in that Secret. The default is cacert, if the Secret has such a key.
  caKey: ""

# The API server's own URL, because its cluster IP works only once Kuryr does. The default is the one that kubeadm has
# published in the ConfigMap kube-public/cluster-info.
apiServer: ""

image:
  repository: localhost/kuryr
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# These are the flags of `kuryrctl bootstrap`, which the chart runs before each install and upgrade.
network:
  # The default is 10.244.0.0/16, and fd00:244::/64 if the cluster has IPv6.
  podRanges: []
  # The default is what Kubernetes reports.
  serviceRanges: []
  # The default is the router of the nodes' VMs, or else a new one.
  router: ""
  # The pods' security group admits only the cluster and these ranges. By default, it admits everybody.
  admit: []

# Options of kuryr.conf by section, such as `neutron_defaults: {pod_subnet: pods}`.
config: {}

# They need Kubernetes 1.30.
admissionPolicies: true

# What you leave empty here stays as in the manifests.
controller:
  # Further ones stand by. Each needs a node of its own.
  replicas: 1
  resources: {}
  nodeSelector: {}
  # These are added to the manifest's.
  tolerations: []
  podAnnotations: {}

daemon:
  # Where the nodes' container runtime looks for CNI plugins.
  pluginDirectory: /opt/cni/bin
  resources: {}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

# Stops the controller, and deletes all that Kuryr has in OpenStack. Pods lose their network.
removeFromOpenStack: false
