# For `promtool test rules`.
rule_files: [../../etc/kuryr/monitoring/alerts.yaml]
tests:
  - name: a healthy cluster raises nothing
    interval: 1m
    input_series:
      - series: 'kuryr_leader{instance="a"}'
        values: 1x90
      - series: 'kuryr_ready{instance="a"}'
        values: 1x90
      - series: 'up{job="k",instance="a"}'
        values: 1x90
      - series: 'up{job="other",instance="b"}'
        values: 0x90
      - series: 'kuryr_build_info{job="k",instance="a"}'
        values: 1x90
      - series: 'kuryr_pods{state="waiting"}'
        values: 0x80 5x9
      - series: 'kuryr_cni_request_duration_seconds_count{error="True",instance="a"}'
        values: 3x90
      - series: 'kuryr_openstack_calls_total{service="Neutron",outcome="refused"}'
        values: 0+9x90
      - series: 'kuryr_openstack_calls_total{service="Neutron",outcome="no_answer"}'
        values: 0+1x90
      - series: 'kuryr_queue_depth{queue="pods",state="failing"}'
        values: 0x90
      - series: 'kuryr_quota_free_count{resource="ports"}'
        values: -1x90
      - series: 'kuryr_port_quota_per_subnet{subnet_id="s"}'
        values: 200x90
      - series: 'kuryr_critical_lb_members_count{lb_name="default/kubernetes"}'
        values: 1x90
      - series: 'kuryr_critical_lb_state{lb_name="default/kubernetes",kuryr_critical_lb_state="ERROR"}'
        values: 0x90
      - series: 'kuryr_network_policies{state="pending"}'
        values: 0x90
      - series: 'kuryr_kubernetes_credentials_expiry_timestamp_seconds{instance="a"}'
        values: 9000000x90
      - series: 'kuryr_kubernetes_credentials_expiry_timestamp_seconds{instance="short"}'
        values: 3600+60x90
      - series: 'kuryr_kubernetes_token_renewal_timestamp_seconds{instance="short"}'
        values: 720+60x90
      - series: 'kuryr_reload_failed{instance="a"}'
        values: 0x90
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 85m, exp_samples: []}
  - name: each fault raises its alert
    interval: 1m
    input_series:
      - series: 'kuryr_leader{instance="a"}'
        values: 0x90
      - series: 'kuryr_ready{instance="a"}'
        values: 0x90
      - series: 'up{job="k",instance="a"}'
        values: 1x5 0x84
      - series: 'up{job="other",instance="b"}'
        values: 0x90
      - series: 'kuryr_build_info{job="k",instance="a"}'
        values: 1x5
      - series: 'kuryr_pods{state="waiting"}'
        values: 5x90
      - series: 'kuryr_cni_request_duration_seconds_count{error="True",instance="a"}'
        values: 0+1x90
      - series: 'kuryr_openstack_calls_total{service="Neutron",outcome="refused"}'
        values: 0+1x90
      - series: 'kuryr_openstack_calls_total{service="Neutron",outcome="no_answer"}'
        values: 0+9x90
      - series: 'kuryr_queue_depth{queue="pods",state="failing"}'
        values: 2x90
      - series: 'kuryr_quota_free_count{resource="ports"}'
        values: 3x90
      - series: 'kuryr_port_quota_per_subnet{subnet_id="s"}'
        values: 0x90
      - series: 'kuryr_critical_lb_members_count{lb_name="default/kubernetes"}'
        values: 1x90
      - series: 'kuryr_critical_lb_state{lb_name="default/kubernetes",kuryr_critical_lb_state="ERROR"}'
        values: 1x90
      - series: 'kuryr_network_policies{state="pending"}'
        values: 1x90
      - series: 'kuryr_kubernetes_credentials_expiry_timestamp_seconds{instance="a"}'
        values: 90000x90
      - series: 'kuryr_kubernetes_credentials_expiry_timestamp_seconds{instance="overdue"}'
        values: 90000x90
      - series: 'kuryr_kubernetes_token_renewal_timestamp_seconds{instance="overdue"}'
        values: 600x90
      - series: 'kuryr_reload_failed{instance="a"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 85m
        exp_samples:
          - {labels: '{alertname="KuryrNoLeader"}', value: 1}
          - {labels: '{alertname="KuryrNotReady"}', value: 1}
          - {labels: '{alertname="KuryrServiceGone"}', value: 1}
          - {labels: '{alertname="KuryrPodsWaiting"}', value: 1}
          - {labels: '{alertname="KuryrCNIFailing"}', value: 1}
          - {labels: '{alertname="KuryrOpenStackFailing"}', value: 1}
          - {labels: '{alertname="KuryrWorkFailing"}', value: 1}
          - {labels: '{alertname="KuryrQuotaLow"}', value: 1}
          - {labels: '{alertname="KuryrSubnetLow"}', value: 1}
          - {labels: '{alertname="KuryrCriticalBalancerDown"}', value: 1}
          - {labels: '{alertname="KuryrPolicyNotApplied"}', value: 1}
          - {labels: '{alertname="KuryrCredentialsExpiring"}', value: 2}
          - {labels: '{alertname="KuryrReloadRefused"}', value: 1}
