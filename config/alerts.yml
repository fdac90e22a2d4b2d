# Prometheus alert rules. They expect the daemons to be scraped as the job "matmuld".
groups:
  - name: matmuld
    rules:
      - alert: MatmuldDown
        expr: up{job="matmuld"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. See systemctl status matmuld."

      - alert: MatmuldNotReady
        expr: matmuld_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} runs but takes no work. Its /health gives the reason."

      - alert: MatmuldRestarting
        expr: changes(process_start_time_seconds{job="matmuld"}[15m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Exit status 70 means that the device failed."

      - alert: MatmuldUnchecked
        expr: matmuld_checked_product_age_seconds > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not passed a checked product for over a minute."

      - alert: MatmuldShedding
        expr: sum without (matrix, code) (rate(matmuld_errors_total{code=~"overloaded|timeout"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns work away. Raise its limits or add a daemon."

      - alert: MatmuldQueueSlow
        expr: histogram_quantile(0.99, rate(matmuld_queue_seconds_bucket[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in a hundred waits over 50 ms on {{ $labels.instance }}."

      - alert: MatmuldMemoryNearLimit
        expr: matmuld_host_memory_bytes / matmuld_host_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance }} hold over 90% of limits.memory_bytes."

      - alert: MatmuldReloadFailed
        expr: matmuld_last_reload_failed == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves its old matrices, and may not survive a restart. See its log."

      - alert: MatmuldTableRefusesWrites
        expr: increase(matmuld_table_failed_writes_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} on {{ $labels.instance }} may have filled its disk or device. See the log."

      - alert: MatmuldReplicasDiffer
        expr: count by (job, matrix) (count by (job, matrix, version) (matmuld_matrix_info)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Daemons serve different versions of {{ $labels.matrix }}."
