apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrnodes.openstack.org
  annotations:
    kuryr.openstack.org/revision: "6"
spec:
  group: openstack.org
  scope: Cluster
  names: {kind: KuryrNode, plural: kuryrnodes, singular: kuryrnode}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Neutron host, type: string, jsonPath: .status.neutronHost}
        - {name: Backend, type: string, jsonPath: .status.backend}
        - {name: Address, type: string, jsonPath: '.spec.uplink.subnets[0].address'}
        - {name: kube-proxy, type: boolean, priority: 1, jsonPath: .status.uplink.kubeProxy}
        - {name: Trouble, type: string, priority: 1, jsonPath: .status.uplink.trouble}
        - {name: Version, type: string, jsonPath: .status.version}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: What kuryr-daemon and kuryr-controller tell each other about the Node with the same name.
          type: object
          properties:
            spec:
              type: object
              properties:
                disconnected:
                  description: The node had a port of its own, and is to remove it.
                  type: boolean
                nesting:
                  description: Present if the node is a VM whose pods share its port.
                  type: object
                  required: [driver]
                  properties:
                    driver: {type: string, enum: [nested-vlan, nested-macvlan]}
                    parent:
                      description: That port.
                      type: object
                      properties:
                        port: {type: string}
                        mac: {type: string}
                        network: {type: string}
                    trouble:
                      description: Why no pod can have a port there.
                      type: string
                uplink:
                  description: The node's own port on the pod network.
                  type: object
                  required: [port, mac, bridge, subnets, serviceRanges, kubeProxy]
                  properties:
                    port: {type: string}
                    kind:
                      description: With parent, the node is nested, and this port only holds its forwarding addresses.
                      type: string
                      enum: [veth, hybrid, parent]
                    mac: {type: string}
                    bridge: {type: string}
                    mtu: {type: integer}
                    subnets:
                      type: array
                      items:
                        type: object
                        properties:
                          cidr: {type: string}
                          gateway: {type: string}
                          address: {type: string}
                          forwardingAddress: {type: string}
                    serviceRanges: {type: array, items: {type: string}}
                    namespaceRanges: {type: array, items: {type: string}}
                    chosenRanges: {type: array, items: {type: string}}
                    kubeProxy:
                      description: The node's pods call cluster IPs through this port.
                      type: boolean
            status:
              type: object
              properties:
                neutronHost:
                  description: The name under which Neutron knows the node. Its ports are bound to it.
                  type: string
                  maxLength: 255
                backend:
                  description: What programs the node's Open vSwitch, ovn or ovs. A nested node has its driver here.
                  type: string
                version:
                  description: The daemon's version.
                  type: string
                healthPort:
                  description: The TCP port of the daemon's /ready.
                  type: integer
                  minimum: 0
                  maximum: 65535
                letGo:
                  description: The UIDs of the pods whose recalled ports the node has unplugged for good.
                  type: array
                  items: {type: string}
                uplink:
                  type: object
                  properties:
                    port:
                      description: The node's own port, once it is plugged.
                      type: string
                    kubeProxy:
                      description: kube-proxy runs on the node.
                      type: boolean
                    trouble: {type: string}
