apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrnodes.openstack.org
  annotations:
    kuryr.openstack.org/revision: "1"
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
        - {name: Version, type: string, jsonPath: .status.version}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: What kuryr-daemon reports about the Node with the same name.
          type: object
          properties:
            status:
              type: object
              properties:
                neutronHost:
                  description: The name under which Neutron knows the node. Its ports are bound to it.
                  type: string
                  maxLength: 255
                backend:
                  description: What programs the node's Open vSwitch, ovn or ovs.
                  type: string
                version:
                  description: The daemon's version.
                  type: string
