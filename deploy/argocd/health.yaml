# Argo CD health checks for Thimble's kinds:
#   kubectl -n argocd patch configmap argocd-cm --type merge --patch-file deploy/argocd/health.yaml
data:
  resource.customizations.health.thimble.dev_SandboxSession: |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready = conditions.Ready
    if ready ~= nil and ready.reason == "Invalid" then
      return {status = "Degraded", message = ready.message}
    end
    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator."}
    end
    -- Idleness and the TTL are what the spec asks for, so they must not hold up a sync.
    if status.phase == "Suspended" or status.phase == "Expired" then
      return {status = "Healthy", message = ready.message}
    end
    if status.phase == "Failed" then
      return {status = "Degraded", message = ready.message}
    end
    for _, name in ipairs({"Accepted", "Saved"}) do
      if conditions[name] ~= nil and conditions[name].status == "False" then
        return {status = "Degraded", message = conditions[name].message}
      end
    end
    return {status = status.phase == "Ready" and "Healthy" or "Progressing", message = ready.message}

  # A pool that is short of pods is healthy: claims empty it all the time.
  resource.customizations.health.thimble.dev_SandboxTemplate: &ready |
    local status = obj.status or {}
    local ready = (status.conditions or {})[1]
    -- An object that the operator cannot read has a condition with no generation.
    if ready == nil or (ready.observedGeneration or obj.metadata.generation) ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator."}
    end
    if ready.status == "True" then
      return {status = "Healthy", message = ""}
    end
    local passes = ready.reason == "Starting" or ready.reason == "Unschedulable"
    return {status = passes and "Progressing" or "Degraded", message = ready.message}

  resource.customizations.health.thimble.dev_SandboxTenant: *ready

  resource.customizations.health.thimble.dev_CommandPolicy: *ready

  resource.customizations.health.thimble.dev_SandboxApproval: |
    local state = (obj.status or {}).state or "Pending"
    if state == "Pending" then
      return {status = "Suspended", message = "Waiting for an approver."}
    end
    return {status = "Healthy", message = state}
