apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrportpools.openstack.org
  annotations:
    kuryr.openstack.org/revision: "3"
spec:
  group: openstack.org
  scope: Cluster
  names: {kind: KuryrPortPool, plural: kuryrportpools, singular: kuryrportpool, shortNames: [kpp]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Ready, type: integer, jsonPath: .status.ready}
        - {name: Wanted, type: integer, jsonPath: .status.wanted}
        - {name: In use, type: integer, jsonPath: .status.inUse}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Unchecked, type: integer, priority: 1, jsonPath: .status.unchecked}
        - {name: Network, type: string, priority: 1, jsonPath: .spec.network.name}
        - {name: Trouble, type: string, priority: 1, jsonPath: .status.trouble}
      schema:
        openAPIV3Schema:
          description: Neutron ports of one kind that are kept plugged on one node, for pods to start on.
          type: object
          properties:
            spec:
              description: Written by kuryr-controller, but for the request.
              type: object
              required: [nodeName]
              properties:
                nodeName: {type: string}
                neutronHost: {type: string}
                backend: {type: string}
                parent:
                  description: On a nested node, the port on whose trunk these are.
                  type: object
                  properties:
                    port: {type: string}
                    mac: {type: string}
                    network: {type: string}
                settings:
                  description: A digest of the options from which the network was looked up.
                  type: string
                network:
                  description: The project, network, subnets and security groups of every port.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-map-type: atomic
                request:
                  description: From kuryrctl pool fill or drain.
                  type: object
                  required: [until]
                  properties:
                    until: {type: string, format: date-time}
                    total:
                      description: Keep this many ports, counting those in use.
                      type: integer
                      minimum: 0
                      maximum: 100000
                    drain:
                      description: Keep no idle port.
                      type: boolean
                ports:
                  description: By port id, in use or not.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties:
                    type: object
                    required: [generation, mac, addresses]
                    properties:
                      generation:
                        description: Raised each time the port must be plugged afresh, or is to be retired.
                        type: integer
                        minimum: 1
                      mac: {type: string}
                      addresses: {type: array, items: {type: string}}
                      bridge:
                        description: It is a veth on this bridge. A port has this or one of the next three.
                        type: string
                      hybrid:
                        description: It has the hybrid plug, on this bridge.
                        type: string
                      vhostUser:
                        type: object
                        properties:
                          bridge: {type: string}
                          mode: {type: string, enum: [client, server]}
                      vlan:
                        description: It is a subport with this VLAN id.
                        type: integer
                        minimum: 1
                        maximum: 4094
                      filtered: {type: boolean}
                      active:
                        description: Neutron has reported it ACTIVE. Used only without OVN.
                        type: boolean
                      lastNamespace:
                        description: It has had a pod since it was last compared with Neutron. Empty if unknown.
                        type: string
                      retire: {type: boolean}
                      keptFor:
                        description: The UID of a pod that runs on this retiring port, and may have it in a new sandbox.
                        type: string
            status:
              type: object
              properties:
                ports:
                  description: From kuryr-daemon. The generation of each port that it has plugged, or let go.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties: {type: integer, minimum: 1}
                refused:
                  description: From kuryr-daemon. By pod UID, a port that it will not give to that pod.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties:
                    type: object
                    properties:
                      port: {type: string}
                      generation: {type: integer}
                ready:
                  description: Idle ports that any pod can take.
                  type: integer
                  minimum: 0
                unchecked:
                  description: Idle ports that serve only their last pod's namespace until they are compared with Neutron.
                  type: integer
                  minimum: 0
                wanted: {type: integer, minimum: 0}
                inUse: {type: integer, minimum: 0}
                ending:
                  description: It gives out no more ports, and goes with its last pod.
                  type: boolean
                trouble:
                  description: Why the pool cannot grow or shrink now.
                  type: string
