# Each alert is silent at first, then fires for the "bad" series and for no other.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="phoenix", instance="bad"}', values: 1 0x10 }
      - { series: 'up{job="phoenix", instance="good"}', values: 1 1 1 1 0 0 1x5 }
      - { series: 'up{job="other", instance="other"}', values: 0x10 }
    alert_rule_test:
      - { alertname: PhoenixEdgeDown, eval_time: 2m }
      - alertname: PhoenixEdgeDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, job: phoenix, instance: bad }
            exp_annotations: { summary: "The edge does not answer." }

  - interval: 1m
    input_series:
      - { series: 'phoenix_signature_failures_total{instance="bad"}', values: 0+5x10 }
      - { series: 'phoenix_signature_failures_total{instance="good"}', values: 0 9x10 }
    alert_rule_test:
      - { alertname: PhoenixKeyserverNotSigning, eval_time: 3m }
      - alertname: PhoenixKeyserverNotSigning
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "Handshakes fail because the keyserver does not sign them." }

  - interval: 1m
    input_series:
      - { series: 'phoenix_site_lease_end_seconds{instance="bad", site="a"}', values: 86400x40 }
      - { series: 'phoenix_site_lease_end_seconds{instance="good", site="a"}', values: 86400x9 87000x9 87600x9 88200x10 }
      - { series: 'phoenix_site_lease_end_seconds{instance="new", site="a"}', values: _x30 88200x10 }
    alert_rule_test:
      - { alertname: PhoenixLeasesNotRenewed, eval_time: 20m }
      - alertname: PhoenixLeasesNotRenewed
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "No provisioner has renewed this edge's leases for 30 minutes." }

  - interval: 1m
    input_series:
      - { series: 'phoenix_site_lease_end_seconds{instance="bad", site="a"}', values: 300x10 }
      - { series: 'phoenix_site_lease_end_seconds{instance="good", site="a"}', values: 90+60x10 }
    alert_rule_test:
      - { alertname: PhoenixLeaseEnded, eval_time: 4m }
      - alertname: PhoenixLeaseEnded
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "Sites are not served, because their leases have ended." }

  - interval: 1m
    input_series:
      - { series: 'phoenix_site_certificate_end_seconds{instance="one", site="bad"}', values: 600000x70 }
      - { series: 'phoenix_site_certificate_end_seconds{instance="two", site="bad"}', values: 600000x70 }
      - { series: 'phoenix_site_certificate_end_seconds{instance="one", site="good"}', values: 700000x70 }
    alert_rule_test:
      - { alertname: PhoenixCertificateExpiring, eval_time: 30m }
      - alertname: PhoenixCertificateExpiring
        eval_time: 65m
        exp_alerts:
          - exp_labels: { severity: warning, site: bad }
            exp_annotations: { summary: "The site's certificate expires within a week." }

  - interval: 1m
    input_series:
      - { series: 'phoenix_origin_errors_total{instance="one", site="bad"}', values: 0+60x20 }
      - { series: 'phoenix_origin_errors_total{instance="one", site="good"}', values: 0+1x20 }
    alert_rule_test:
      - { alertname: PhoenixOriginFailing, eval_time: 5m }
      - alertname: PhoenixOriginFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, site: bad }
            exp_annotations: { summary: "No origin answers some of the site's requests." }

  - interval: 1m
    input_series:
      - { series: 'phoenix_requests_total{instance="bad", site="a", status="5xx"}', values: 0+10x20 }
      - { series: 'phoenix_requests_total{instance="bad", site="a", status="2xx"}', values: 0+90x20 }
      - { series: 'phoenix_requests_total{instance="good", site="a", status="5xx"}', values: 0+10x20 }
      - { series: 'phoenix_requests_total{instance="good", site="a", status="2xx"}', values: 0+900x20 }
    alert_rule_test:
      - { alertname: PhoenixServerErrors, eval_time: 5m }
      - alertname: PhoenixServerErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "Over 5% of the edge's responses are errors." }

  - interval: 1m
    input_series:
      - { series: 'phoenix_limited_total{instance="bad", limit="connections"}', values: 0+5x10 }
      - { series: 'phoenix_limited_total{instance="good", limit="client_connections"}', values: 0+5x10 }
    alert_rule_test:
      - { alertname: PhoenixEdgeFull, eval_time: 3m }
      - alertname: PhoenixEdgeFull
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad, limit: connections }
            exp_annotations: { summary: "The edge turns visitors away at one of its overall limits." }

  - interval: 1m
    input_series:
      - { series: 'phoenix_handshakes_total{instance="bad", site="a", kind="full"}', values: 9 1 9 1 9 1 9 }
      - { series: 'phoenix_handshakes_total{instance="good", site="a", kind="full"}', values: 9 1 2 3 4 5 6 }
    alert_rule_test:
      - { alertname: PhoenixEdgeRestarting, eval_time: 3m }
      - alertname: PhoenixEdgeRestarting
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "The edge has restarted three times in 15 minutes." }
