apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kuryr-cni-ds
  namespace: kube-system
  labels: {app: kuryr-cni, tier: node}
spec:
  selector:
    matchLabels: {app: kuryr-cni}
  updateStrategy:
    # A node's socket and ports serve one daemon at a time. Running pods need none.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {app: kuryr-cni, tier: node}
    spec:
      serviceAccountName: kuryr-cni
      priorityClassName: system-node-critical
      hostNetwork: true
      # It moves the connected UDP sockets of other pods to another backend when theirs has left.
      hostPID: true
      dnsPolicy: Default
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {operator: Exists}
      containers:
        - name: kuryr-cni
          image: kuryr
          command: [cni_ds_init]
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: KUBERNETES_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: health, containerPort: 8090}
            - {name: metrics, containerPort: 9655}
          livenessProbe:
            httpGet: {path: /alive, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: health}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            requests: {cpu: 20m, memory: 32Mi}
          securityContext:
            # It enters the pods' namespaces and writes /proc/sys/net, which is read-only in any other container.
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/kuryr, readOnly: true}
            - {name: plugins, mountPath: /opt/cni/bin}
            - {name: cni-config, mountPath: /etc/cni/net.d}
            - {name: run, mountPath: /run/kuryr}
            - {name: openvswitch, mountPath: /run/openvswitch}
            - {name: vhostuser, mountPath: /var/cni/vhostuser}
            # A runtime names a pod's namespace by a mount that it makes later, or by a path in /proc. The node's cgroup
            # and BPF file systems are found through /proc too.
            - {name: netns, mountPath: /run/netns, mountPropagation: HostToContainer}
            - {name: proc, mountPath: /host_proc, readOnly: true}
      volumes:
        - name: config
          configMap: {name: kuryr-config}
        - name: plugins
          hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}
        - name: cni-config
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        # The plugin's socket, and the record of attachments, which the next daemon needs.
        - name: run
          hostPath: {path: /run/kuryr, type: DirectoryOrCreate}
        # The directory, since Open vSwitch makes its sockets anew at each start. A nested node has none.
        - name: openvswitch
          hostPath: {path: /run/openvswitch, type: DirectoryOrCreate}
        - name: vhostuser
          hostPath: {path: /var/cni/vhostuser, type: DirectoryOrCreate}
        - name: netns
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
        - name: proc
          hostPath: {path: /proc, type: Directory}
