apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrclusters.openstack.org
  annotations:
    kuryr.openstack.org/revision: "1"
spec:
  group: openstack.org
  scope: Cluster
  names: {kind: KuryrCluster, plural: kuryrclusters, singular: kuryrcluster}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Socket hooks, type: boolean, jsonPath: .spec.socketHooks}
        - {name: Load balancers, type: string, jsonPath: .spec.loadBalancers}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            What every node needs to know about the cluster to serve Services. Written by kuryr-controller, under the
            name cluster.
          type: object
          properties:
            spec:
              type: object
              properties:
                socketHooks:
                  description: The nodes translate cluster IPs and the nodes' addresses in the sockets of their pods.
                  type: boolean
                preferKubeProxy:
                  description: A node that runs kube-proxy leaves cluster IPs to it.
                  type: boolean
                loadBalancers:
                  description: Which Services get a load balancer in Octavia.
                  type: string
                  enum: [none, onRequest, all]
                ranges:
                  description: The subnets of pods and of cluster IPs.
                  type: array
                  items: {type: string}
                floatingIPs:
                  description: The namespace that uses each floating IP. It is empty for that of an IngressClass.
                  type: object
                  additionalProperties: {type: string}
                grants:
                  description: The addresses that Services may name, as pairs of a namespace and an address.
                  type: object
                  properties:
                    nodeAddresses: {type: array, items: {type: array, items: {type: string}}}
                    floatingIPs: {type: array, items: {type: array, items: {type: string}}}
