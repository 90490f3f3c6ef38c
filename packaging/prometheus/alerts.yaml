# For the edges' /metrics, scraped as the job "phoenix". A site is named by its id, which
# phoenix_site_info maps to a domain.
groups:
  - name: phoenix
    rules:
      - alert: PhoenixEdgeDown
        expr: up{job="phoenix"} == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "The edge does not answer." }

      - alert: PhoenixKeyserverNotSigning
        expr: rate(phoenix_signature_failures_total[2m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Handshakes fail because the keyserver does not sign them." }

      # An audit renews every lease each 10 minutes or sooner, whatever the lease's length.
      - alert: PhoenixLeasesNotRenewed
        expr: >
          max by (instance) (changes(phoenix_site_lease_end_seconds[30m])) == 0
          and on (instance) phoenix_site_lease_end_seconds offset 30m
        labels: { severity: warning }
        annotations: { summary: "No provisioner has renewed this edge's leases for 30 minutes." }

      - alert: PhoenixLeaseEnded
        expr: count by (instance) (phoenix_site_lease_end_seconds < time())
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "Sites are not served, because their leases have ended." }

      - alert: PhoenixCertificateExpiring
        expr: min by (site) (phoenix_site_certificate_end_seconds) - time() < 7 * 86400
        for: 1h
        labels: { severity: warning }
        annotations: { summary: "The site's certificate expires within a week." }

      - alert: PhoenixOriginFailing
        expr: sum by (site) (rate(phoenix_origin_errors_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "No origin answers some of the site's requests." }

      - alert: PhoenixServerErrors
        expr: >
          sum by (instance) (rate(phoenix_requests_total{status="5xx"}[5m]))
          / sum by (instance) (rate(phoenix_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Over 5% of the edge's responses are errors." }

      - alert: PhoenixEdgeFull
        expr: rate(phoenix_limited_total{limit=~"connections|waiting"}[2m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "The edge turns visitors away at one of its overall limits." }

      - alert: PhoenixEdgeRestarting
        expr: max by (instance) (resets(phoenix_handshakes_total[15m])) >= 3
        labels: { severity: warning }
        annotations: { summary: "The edge has restarted three times in 15 minutes." }
