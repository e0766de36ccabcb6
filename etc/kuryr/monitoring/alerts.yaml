# Prometheus alert rules for Kuryr. They assume one cluster in one Prometheus.
groups:
  - name: kuryr
    rules:
      - alert: KuryrNoLeader
        expr: absent(kuryr_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No kuryr-controller leads"
          description: "New pods, Services and policies wait. See `systemctl status kuryr-controller`."
      - alert: KuryrNotReady
        expr: kuryr_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Kuryr on {{ $labels.instance }} is not ready"
          description: "Run `kuryrctl doctor` on that machine."
      - alert: KuryrServiceGone
        expr: up == 0 and on (job, instance) last_over_time(kuryr_build_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Kuryr on {{ $labels.instance }} does not answer"
          description: "If it is a daemon, no pod can start on that node. See `kuryrctl status`."
      - alert: KuryrPodsWaiting
        expr: kuryr_pods{state="waiting"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods have no port"
          description: "`kuryrctl status` lists them, with the cause."
      - alert: KuryrCNIFailing
        expr: sum by (instance) (rate(kuryr_cni_request_duration_seconds_count{error="True"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "CNI calls keep failing on {{ $labels.instance }}"
          description: "Run `kuryrctl doctor` on that node."
      - alert: KuryrOpenStackFailing
        expr: >-
          sum by (service) (rate(kuryr_openstack_calls_total{outcome!~"ok|refused"}[10m]))
          / sum by (service) (rate(kuryr_openstack_calls_total[10m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of the calls to {{ $labels.service }} fail"
          description: "See `journalctl -u kuryr-controller`."
      - alert: KuryrWorkFailing
        expr: kuryr_queue_depth{state="failing"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Work on {{ $labels.queue }} keeps failing"
          description: "`kuryrctl status` lists what is stuck."
      - alert: KuryrQuotaLow
        expr: kuryr_quota_free_count{resource=~"ports|security_groups|security_group_rules"} >= 0 < 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The quota for {{ $labels.resource }} has {{ $value }} left"
          description: "`kuryrctl doctor` gives the command that raises it."
      - alert: KuryrSubnetLow
        expr: kuryr_port_quota_per_subnet < 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Subnet {{ $labels.subnet_id }} has {{ $value }} free addresses"
          description: "Pods on it will wait for one. Widen its allocation pool, or free some ports."
      - alert: KuryrCriticalBalancerDown
        expr: >-
          kuryr_critical_lb_members_count == 0
          or kuryr_critical_lb_state{kuryr_critical_lb_state=~"ERROR|DELETED"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The load balancer of {{ $labels.lb_name }} cannot serve"
          description: "Run `kuryrctl explain service {{ $labels.lb_name }}`."
      - alert: KuryrPolicyNotApplied
        expr: kuryr_network_policies{state="pending"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} NetworkPolicies are not applied in full"
          description: "`kuryrctl status` lists them."
      - alert: KuryrCredentialsExpiring
        # A short token is always near its end, which does no harm while it is renewed in time.
        expr: >-
          kuryr_kubernetes_credentials_expiry_timestamp_seconds - time() < 14 * 86400
          unless kuryr_kubernetes_token_renewal_timestamp_seconds > time()
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The Kubernetes credentials of {{ $labels.instance }} expire within two weeks"
          description: "The journal says why a token is not renewed. `kuryrctl bootstrap` issues a new one."
      - alert: KuryrReloadRefused
        expr: kuryr_reload_failed == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Kuryr on {{ $labels.instance }} has refused its new settings"
          description: "It runs on the old ones, and a restart would fail. Run `kuryrctl doctor` there."
