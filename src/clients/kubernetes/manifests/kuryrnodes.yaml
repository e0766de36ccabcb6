apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrnodes.openstack.org
  annotations:
    kuryr.openstack.org/revision: "9"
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
        - {name: Cluster IPs, type: boolean, jsonPath: .status.services.clusterIPs}
        - {name: kube-proxy, type: boolean, priority: 1, jsonPath: .status.uplink.kubeProxy}
        - {name: Trouble, type: string, priority: 1, jsonPath: .status.uplink.trouble}
        - {name: Version, type: string, jsonPath: .status.version}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            The network state of the Node with the same name. kuryr-controller writes the spec, and kuryr-daemon writes
            the status.
          type: object
          properties:
            spec:
              type: object
              properties:
                disconnected:
                  description: The node had a port of its own, and kuryr-daemon must remove it.
                  type: boolean
                host:
                  description: What the daemons need to know about this node to serve Services.
                  type: object
                  properties:
                    addresses:
                      description: The addresses that the Node lists.
                      type: array
                      items: {type: string}
                    zone: {type: string}
                    namespaces:
                      description: The namespaces that have a pod with hostNetwork on the node.
                      type: array
                      items: {type: string}
                    ports:
                      description: >-
                        The ports that pods may call on the node, or on an API server that the node relays to. A pod's
                        call to `address` is sent to `via`.
                      type: array
                      items:
                        type: object
                        properties:
                          protocol: {type: string}
                          address: {type: string}
                          via: {type: string}
                nesting:
                  description: This is present if the node is a VM whose pods share the VM's Neutron port.
                  type: object
                  required: [driver]
                  properties:
                    driver: {type: string, enum: [nested-vlan, nested-macvlan]}
                    parent:
                      description: The VM's Neutron port.
                      type: object
                      properties:
                        port: {type: string}
                        mac: {type: string}
                        network: {type: string}
                    trouble:
                      description: The reason why no pod can get a port on this node.
                      type: string
                sharedMac:
                  description: Pods on the VM's own network use its MAC address through ipvlan, in place of macvlan.
                  type: boolean
                uplink:
                  description: The node's own port on the pod network.
                  type: object
                  required: [port, mac, bridge, subnets, serviceRanges, kubeProxy]
                  properties:
                    port: {type: string}
                    kind:
                      description: >-
                        How the port is plugged. With the value parent, the node is a VM, and this port only reserves
                        the addresses that the node forwards traffic from.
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
                    nodePorts:
                      description: The NodePorts on which the port admits the clients of load balancers.
                      type: array
                      items:
                        type: object
                        required: [family, protocol, first, last]
                        properties:
                          family: {type: string, enum: [IPv4, IPv6]}
                          protocol: {type: string, enum: [TCP, UDP, SCTP]}
                          first: {type: integer, minimum: 0, maximum: 65535}
                          last: {type: integer, minimum: 0, maximum: 65535}
                    anySource:
                      description: The port may send from any address, so that pods can see the clients of the node.
                      type: boolean
                    clientRanges:
                      description: If the port may not send from any address, pods see the clients in these ranges.
                      type: array
                      items: {type: string}
                    kubeProxy:
                      description: The node's pods reach cluster IPs through this port, and so through kube-proxy.
                      type: boolean
            status:
              type: object
              properties:
                neutronHost:
                  description: >-
                    The host name under which Neutron knows the node. The node's ports are bound to this name.
                  type: string
                  maxLength: 255
                backend:
                  description: >-
                    The Neutron back end that programs the node's Open vSwitch, either ovn or ovs. A nested node reports
                    its driver instead.
                  type: string
                version:
                  description: The version of kuryr-daemon.
                  type: string
                choosesPorts:
                  description: kuryr-daemon gives pods the ports of the node's pools by itself.
                  type: boolean
                ipvlan:
                  description: kuryr-daemon and the kernel of a nested node can give pods an ipvlan.
                  type: boolean
                healthPort:
                  description: The TCP port on which kuryr-daemon serves /ready.
                  type: integer
                  minimum: 0
                  maximum: 65535
                services:
                  type: object
                  properties:
                    loadBalancers:
                      description: The node passes the calls of load balancers on to the backends.
                      type: boolean
                    clusterIPs:
                      description: The node serves cluster IPs itself.
                      type: boolean
                    trouble:
                      description: The reason why the node does not serve Services as it should.
                      type: string
                letGo:
                  description: >-
                    The UIDs of the pods whose ports the controller has recalled, and which the node has unplugged and
                    will not plug for them again.
                  type: array
                  items: {type: string}
                uplink:
                  type: object
                  properties:
                    port:
                      description: The id of the node's own port, once it is plugged.
                      type: string
                    kubeProxy:
                      description: kube-proxy runs on the node.
                      type: boolean
                    trouble: {type: string}
