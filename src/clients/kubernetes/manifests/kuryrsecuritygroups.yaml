apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kuryrsecuritygroups.openstack.org
  annotations:
    kuryr.openstack.org/revision: "2"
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
          description: >-
            The state of one security group that enforces NetworkPolicies. When several controllers are active, the lead
            controller writes it for the others.
          type: object
          properties:
            spec:
              type: object
              properties:
                purpose: {type: string}
                id: {type: string}
                plan: {type: string, description: "A digest of the rules that the security group should have."}
                tight: {type: boolean, description: "The security group has no rules other than the planned ones."}
                whole: {type: boolean, description: "The security group has exactly the planned rules."}
                settled:
                  description: >-
                    The security group has exactly the planned rules, or is as close to that as it can get for now.
                  type: boolean
                exposed:
                  description: >-
                    The address ranges that pods can still reach through an egress rule that is waiting to be deleted.
                  type: array
                  items: {type: string}
                reason: {type: string}
                trouble: {type: string}
