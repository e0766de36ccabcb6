# RBAC cannot limit a node to its own objects.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: kuryr-nodes}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [openstack.org]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [kuryrnodes, kuryrnodes/status, kuryrportpools/status]
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [events]}
  matchConditions:
    - name: is-a-node
      expression: >-
        request.userInfo.username == 'system:serviceaccount:kube-system:kuryr-cni' ||
        request.userInfo.groups.exists(it, it in ['kuryr:nodes', 'system:serviceaccounts:kuryr-nodes'])
  variables:
    - name: names
      expression: >-
        ['kuryr:node:', 'system:serviceaccount:kuryr-nodes:']
        .filter(it, request.userInfo.username.startsWith(it)).map(it, request.userInfo.username.substring(size(it))) +
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - name: concerned
      expression: >-
        request.resource.resource == 'events' ? dyn(object).?source.?host.orValue('') :
        request.resource.resource == 'kuryrnodes' ? object.metadata.name : dyn(oldObject).spec.nodeName
  validations:
    - expression: size(variables.names) > 0
      reason: Forbidden
      message: >-
        these credentials name no node. Use a token of the ServiceAccount kuryr-nodes/NODE, or a certificate for
        kuryr:node:NODE
    - expression: size(variables.names) == 0 || variables.names[0] == variables.concerned
      reason: Forbidden
      message: a node may change only its own objects. Give each node credentials of its own
    - expression: >-
        request.resource.resource != 'kuryrnodes' || request.operation != 'CREATE' ||
        !(dyn(object).?spec.?uplink.hasValue() || dyn(object).?spec.?nesting.hasValue() ||
        dyn(object).?spec.?host.hasValue())
      reason: Forbidden
      message: only kuryr-controller gives a node its port
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: kuryr-nodes}
spec: {policyName: kuryr-nodes, validationActions: [Deny]}
---
# A role that grants all of a namespace must not reach Kuryr's records in it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: kuryr-records}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [openstack.org]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [kuryrports, kuryrloadbalancers, kuryrnetworks, kuryrnetworkpolicies]
  validations:
    - expression: authorizer.group('openstack.org').resource(request.resource.resource).check('patch').allowed()
      reason: Forbidden
      message: Kuryr's records are written by kuryr-controller, or by those who may patch them in every namespace
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: kuryr-records}
spec: {policyName: kuryr-records, validationActions: [Deny]}
---
# Being allowed to edit a namespace is not enough to put its pods into an OpenStack project.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: kuryr-projects}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [namespaces, namespaces/status, namespaces/finalize]
  variables:
    - name: before
      expression: "oldObject == null ? '' : oldObject.metadata.?annotations[?'openstack.org/kuryr-project'].orValue('')"
    - name: after
      expression: object.metadata.?annotations[?'openstack.org/kuryr-project'].orValue('')
  validations:
    - expression: >-
        variables.before == variables.after ||
        authorizer.group('openstack.org').resource('projects').name(variables.after).check('use').allowed()
      reason: Forbidden
      message: >-
        changing the annotation openstack.org/kuryr-project needs the verb use on projects.openstack.org with the
        project's id as its name
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: kuryr-projects}
spec: {policyName: kuryr-projects, validationActions: [Deny]}
---
# A definition can name any subnet that the controller sees, so a role that grants all of a namespace is not enough.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: kuryr-further-networks}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [k8s.cni.cncf.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [network-attachment-definitions]
  variables:
    - name: before
      expression: "oldObject == null ? '' : oldObject.metadata.?annotations[?'openstack.org/kuryr-config'].orValue('')"
    - name: after
      expression: object.metadata.?annotations[?'openstack.org/kuryr-config'].orValue('')
  validations:
    - expression: >-
        variables.before == variables.after ||
        authorizer.group('k8s.cni.cncf.io').resource('network-attachment-definitions').check('patch').allowed()
      reason: Forbidden
      message: >-
        the annotation openstack.org/kuryr-config is written by those who may patch NetworkAttachmentDefinitions in
        every namespace
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: kuryr-further-networks}
spec: {policyName: kuryr-further-networks, validationActions: [Deny]}
---
# kube-proxy knows nothing of [grants], and would give a Service its node's calls to any address that the Service names.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: kuryr-external-ips}
spec:
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [services, services/status]}
  matchConditions:
    # Whoever may write the status of every Service can direct kube-proxy anyway.
    - name: is-a-tenant
      expression: "!authorizer.group('').resource('services').subresource('status').check('patch').allowed()"
  variables:
    - name: portsBefore
      expression: "oldObject == null ? [] : oldObject.spec.?ports.orValue([]).map(it, it.protocol + string(it.port))"
    - name: hasNewPort
      expression: >-
        oldObject == null ||
        object.spec.?ports.orValue([]).exists(it, !(it.protocol + string(it.port) in variables.portsBefore))
    # The status of an internal Service shows its cluster IPs, and for a moment also one that it has just given up.
    - name: clusterIPs
      expression: >-
        object.spec.?clusterIPs.orValue([]) + (oldObject == null ? [] : oldObject.spec.?clusterIPs.orValue([]))
    - name: inStatus
      expression: >-
        object.?status.?loadBalancer.?ingress.orValue([]).map(it, it.?ip.orValue(''))
        .filter(address, address != '' && !(address in variables.clusterIPs))
    # A Service may keep an external IP that it has, but gets no further port on it.
    - name: named
      expression: >-
        object.spec.?externalIPs.orValue([]).filter(address, !(address in object.spec.?clusterIPs.orValue([])) &&
        (variables.hasNewPort || !(address in oldObject.spec.?externalIPs.orValue([])))) +
        variables.inStatus.filter(address, oldObject == null ||
        !oldObject.?status.?loadBalancer.?ingress.orValue([]).exists(it, it.?ip.orValue('') == address))
    # The address that a balancer has put into the status takes further ports, unless it is one of the cluster's own.
    - name: added
      expression: variables.named + variables.inStatus.filter(address, variables.hasNewPort)
    # kube-proxy would take ::ffff:192.0.2.1 for an IPv4 address.
    - name: mixed
      expression: variables.added.filter(address, address.matches('(?i)^[0:]*:ffff:|:.*[.]'))
    # Kubernetes 1.30 has no functions for addresses. So `::` is written out, and each number gets four digits.
    - name: refused
      expression: >-
        variables.added.filter(address, !(address in variables.mixed) &&
        !(request.namespace + ':' + address).matches(params.data.grants) &&
        [address.lowerAscii()
        .replace('::', ':0:0:0:0:0:0:0:0:'.substring(0, 17 - 2 * size(address.findAll('[^:]+'))))
        .findAll('[0-9a-f]+').map(number, ('0000' + number).substring(size(number))).join('.')]
        .exists(key, key in params.data || params.data.ranges.findAll('[^ ]+').map(range, range.split('-'))
        .exists(ends, size(ends[0]) == size(key) && ends[0] <= key && key <= ends[1])))
    - name: ungranted
      expression: variables.named.filter(address, !(request.namespace + ':' + address).matches(params.data.others))
  validations:
    - expression: size(variables.mixed) == 0
      messageExpression: variables.mixed[0] + ' mixes IPv6 and IPv4. Write it as one or the other'
    - expression: size(variables.refused) == 0
      reason: Forbidden
      messageExpression: >-
        variables.refused[0] + ' is for a node, an API server, pods or cluster IPs, so a Service cannot name it or add ' +
        'a port on it. Remove it from the Service. If it is for a node or an API server, you can instead ask the ' +
        'operator to add `' + request.namespace + ':' + variables.refused[0] + '` to [grants] node_addresses in ' +
        'kuryr.conf and restart kuryr-controller'
    - expression: size(variables.ungranted) == 0
      reason: Forbidden
      messageExpression: >-
        'kube-proxy would give this Service the calls that nodes make to ' + variables.ungranted[0] +
        ', so naming it or adding a port on it takes a grant. Remove it from the Service, or ask the operator to ' +
        'add `' + request.namespace + ':' + variables.ungranted[0] + '` to [grants] node_addresses in kuryr.conf ' +
        '(to floating_ips if it is a floating IP) and restart kuryr-controller'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: kuryr-external-ips}
spec:
  policyName: kuryr-external-ips
  # The controller writes it. No Service may wait for that, since the controller may need one to start.
  paramRef: {namespace: kuryr-nodes, name: reserved-addresses, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
# The token of a controller in a pod ends with that pod, and must not buy one that outlasts it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: kuryr-tokens}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [serviceaccounts/token]}
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:kuryr-controller'
  validations:
    - expression: "!request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].hasValue()"
      reason: Forbidden
      message: a controller in a pod gets its tokens from kubelet
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: kuryr-tokens}
spec: {policyName: kuryr-tokens, validationActions: [Deny]}
