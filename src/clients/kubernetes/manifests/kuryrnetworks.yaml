apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrnetworks.openstack.org
  annotations:
    kuryr.openstack.org/revision: "2"
spec:
  group: openstack.org
  scope: Namespaced
  names: {kind: KuryrNetwork, plural: kuryrnetworks, singular: kuryrnetwork, shortNames: [kns]}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: SUBNET-CIDR, type: string, jsonPath: .status.subnetCIDR}
        - {name: Network, type: string, priority: 1, jsonPath: .status.netId}
        - {name: Project, type: string, priority: 1, jsonPath: .spec.projectId}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: The Neutron network of the namespace with the same name. Written by kuryr-controller.
          type: object
          properties:
            spec:
              type: object
              required: [nsName, projectId, nsLabels]
              properties:
                nsName: {type: string}
                projectId: {type: string}
                nsLabels: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status:
              type: object
              properties:
                netId: {type: string}
                subnetId: {type: string}
                subnetCIDR: {type: string}
                routerId: {type: string}
                populated: {type: boolean}
                nsLabels: {type: object, x-kubernetes-preserve-unknown-fields: true}
                network:
                  description: The network with all its subnets. It is present while pods can join the network.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
