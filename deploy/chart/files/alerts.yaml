groups:
  - name: sheaf
    rules:
      - alert: SheafHasNoCoordinator
        expr: absent(sheaf_workers_ready{RELEASE})
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No coordinator reports its metrics.}
      - alert: SheafHasNoWorker
        expr: sheaf_workers_ready{RELEASE,role='coordinator'} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.pod }} has no worker, and refuses every call."}
      - alert: SheafRequestsFail
        expr: >-
          sum by (namespace, job) (rate(sheaf_requests_total{RELEASE,role='coordinator',status=~'UNAVAILABLE|RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN|DATA_LOSS'}[5m]))
          / sum by (namespace, job) (rate(sheaf_requests_total{RELEASE,role='coordinator'}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests meet an overload, an outage or a fault."}
      - alert: SheafLosesWorkers
        expr: max by (namespace, job) (increase(sheaf_workers_lost_total{RELEASE}[15m])) > 2
        labels: {severity: warning}
        annotations: {summary: Workers keep dying or falling silent.}
      - alert: SheafCallKillsWorkers
        expr: increase(sheaf_poisonous_calls_total{RELEASE}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A call killed three workers. The log of {{ $labels.pod }} names it."}
      - alert: SheafStoreFails
        expr: rate(sheaf_store_errors_total{RELEASE}[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "Valkey is down or full, so {{ $labels.pod }} refuses calls on sessions."}
      - alert: SheafCallsWait
        expr: avg by (namespace, job) (sheaf_requests_waiting{RELEASE,role='worker'}) > 16
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Calls keep waiting for a slot. Add workers.}
      - alert: SheafKvMemoryIsShort
        expr: rate(sheaf_preemptions_total{RELEASE,role='worker'}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pod }} keeps setting calls aside for lack of KV memory."}
