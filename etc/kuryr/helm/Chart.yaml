apiVersion: v2
name: kuryr
description: Makes OpenStack Neutron the network of a Kubernetes cluster
type: application
version: 12.0.0
appVersion: 12.0.0
kubeVersion: ">=1.28.0-0"
keywords: [cni, networking, openstack, neutron]
