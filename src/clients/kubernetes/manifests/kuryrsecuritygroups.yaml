apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrsecuritygroups.openstack.org
  annotations:
    kuryr.openstack.org/revision: "1"
spec:
  group: openstack.org
  scope: Cluster
  names: {kind: KuryrSecurityGroup, plural: kuryrsecuritygroups, singular: kuryrsecuritygroup}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Purpose, type: string, jsonPath: .spec.purpose}
        - {name: Group, type: string, jsonPath: .spec.id}
        - {name: Whole, type: boolean, jsonPath: .spec.whole}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: How far one security group of the policies is. The lead of active controllers writes it.
          type: object
          properties:
            spec:
              type: object
              properties:
                purpose: {type: string}
                id: {type: string}
                plan: {type: string, description: A digest of the rules that it is to have.}
                tight: {type: boolean, description: It has no other rule.}
                whole: {type: boolean, description: It has just those.}
                settled: {type: boolean, description: "It is whole, or as near as it can be for now."}
                exposed:
                  description: What pods may still call by a rule that is to go.
                  type: array
                  items: {type: string}
                reason: {type: string}
                trouble: {type: string}
