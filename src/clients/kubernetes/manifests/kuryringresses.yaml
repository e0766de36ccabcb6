apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryringresses.openstack.org
  annotations:
    kuryr.openstack.org/revision: "2"
spec:
  group: openstack.org
  scope: Cluster
  names: {kind: KuryrIngress, plural: kuryringresses, singular: kuryringress}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Address, type: string, jsonPath: .status.address}
        - {name: Balancer, type: string, jsonPath: .status.balancer}
        - {name: Settled, type: string, jsonPath: .status.settled}
        - {name: Trouble, type: string, priority: 1, jsonPath: .status.trouble}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: The load balancer of the IngressClass with the same name. Written by kuryr-controller.
          type: object
          properties:
            spec:
              type: object
              properties:
                classUid: {type: string}
                existingBalancer:
                  description: The id of a load balancer that somebody else created. Kuryr only adds to it.
                  type: string
            status:
              type: object
              properties:
                balancer: {type: string}
                address: {type: string}
                publicIp:
                  type: object
                  properties:
                    ip_id: {type: string}
                    ip_addr: {type: string}
                    alloc_method: {type: string}
                members:
                  description: The addresses of the load balancer's members. No new pod is given one of them.
                  type: array
                  items: {type: string}
                certificates:
                  type: array
                  items:
                    type: object
                    properties:
                      source: {type: string}
                      digest: {type: string}
                      names: {type: array, items: {type: string}}
                      replaces: {type: string}
                      trouble: {type: string}
                usesBarbican: {type: boolean}
                hosts:
                  description: Each host name, with the namespace that claimed it first.
                  type: array
                  items:
                    type: object
                    properties:
                      host: {type: string}
                      namespace: {type: string}
                servesRoutes:
                  description: >-
                    The class serves OpenShift Routes. While this is true, a 404 from listing Routes counts as an error,
                    and not as an empty list.
                  type: boolean
                seniority:
                  description: The UIDs of objects that were created within the same second, oldest first.
                  type: array
                  items: {type: string}
                settled:
                  description: The version of the load balancer. It is present only while there is nothing left to do.
                  type: string
                trouble: {type: string}
