-- Record a send of a task, and the steps that wait on it.
-- args: task (the record's fields), how, attempt (the sender's), same (task, not a replacement),
--       again (it has run before), bare (no header came), reopens, steps, origin (names their
--       workflow), aliases (group to chain), more (only steps, for now), replaces (the
--       send takes its sender's place, so what waits on that is not sent anew), resumer (tells
--       two resumes in one millisecond apart), group (whose first member it is), patient.
--       ARGV 6, 7: the message.
-- how: "call" a caller's send; "step" the next step of a workflow; "retry" by the live attempt;
--      "resend" by the holder of a requeued task; "resume"; "seen" a message that has no record.
-- Reply: verdict ("send", "refuse", "drop"; to a patient caller, "unsettled" or "running");
--        gen, since and deadline for the header; by tag, the records as they were (`before`); the
--        ids that were reopened; whether the task is plain; the process whose attempt it
--        `supersedes`; the stand-in for the send that it has `displaced`.
local task, how = args.task, args.how
local rec, json = load(task.tag)
local earlier, live = rec and rec.gen, rec and not final(rec)
local reopens = how == 'call' or how == 'resume' or args.reopens
local reopened, before = {}, {[task.tag] = json}

-- First, whether this send counts, given the last one under its id.
if rec and rec.gen == task.gen and (how ~= 'resume' or rec.resumer == args.resumer)
    and (how == 'seen' or awaited_by(rec) == awaited_by(task)) then
  -- This very call, repeated after a lost reply. Whatever it may have reopened has no result yet.
  if reopens and rec.since and rec.state == 'queued' then
    reopened[1] = task.id
    for _, step in ipairs(args.steps or {}) do
      local waiting = load(step.tag)
      if waiting and waiting.unsent and not final(waiting) then table.insert(reopened, step.id) end
    end
  end
  return reply({verdict = final(rec) and 'drop' or 'send', gen = rec.gen,
                supersedes = rec.called and rec.owner,
                since = rec.next_since or rec.since, reopened = reopened[1] and reopened or nil})
elseif how == 'resume' and not (rec and final(rec) and not rec.unsettled) then
  return reply({verdict = 'drop'})
elseif rec and how == 'step' and not (live and (rec.unsent or rec.plain))
    and (rec.shared or awaited_by(rec) ~= awaited_by(task)) then
  -- Another workflow has reached this id first, or has stopped before it.
  local left = load(stand_in(task).tag) or stand_in(task)
  keep_message(left)
  give_up(left)
  save(left)
  return reply({verdict = 'drop'})
elseif rec and final(rec) then
  if not reopens then return reply({verdict = 'drop'}) end
  if rec.unsettled and args.patient then return reply({verdict = 'unsettled'}) end
  reopened[1], task.since = task.id, now
  local old = rec
  rec = {v = VERSION, state = 'queued', gen = old.gen, created = old.created, kept = old.kept,
         body = old.body, reviews = old.reviews}
  if how == 'resume' then
    rec.attempts, rec.confirmed, rec.resumer = old.attempts, old.confirmed, args.resumer
  else
    forget_progress(old)
  end
elseif rec and rec.state == 'running' and how == 'call' then
  if args.patient then return reply({verdict = 'running'}) end
  local flag = flag_of(rec)
  reopened[1], task.since = task.id, flag and math.max(now, flag.at + 1) or task.since
elseif rec and how == 'step' and not rec.unsent then
  -- Sent twice by a step that ran twice. Under one generation, only one copy runs.
  return reply({verdict = 'send', gen = rec.gen, since = rec.since})
elseif rec and how == 'step' and rec.attempts and rec.parent_id == task.parent_id then
  return reply({verdict = 'drop'})  -- Likewise, and the first copy has been replaced by a workflow.
elseif rec and (how == 'retry' and rec.attempt ~= args.attempt
                or how == 'resend' and not rec.resend
                or how == 'seen' and task.gen < rec.gen) then
  return reply({verdict = 'drop'})
end
rec = rec or {v = VERSION, state = 'queued', gen = 0, created = now, amnesia = args.again}

-- A cancel that came before its id was known belongs to the id's chain.
local function promote(tag, chain)
  local flag = tag ~= chain and call('GET', PREFIX .. 'f:' .. tag)
  if flag then
    call('SET', PREFIX .. 'f:' .. chain, flag, 'NX', 'PX', call('PTTL', PREFIX .. 'f:' .. tag))
  end
end

-- A budgeted task that a plain one replaces stays in the ledger under its own name.
local function rename(old, new)
  if not (old.plain and old.attempts) then old.name = new.name end
end

-- A group that has ended is sent again under its id. Its members have new ones.
if args.group and not earlier and call('EXISTS', PREFIX .. 'm:' .. args.group) == 0
    and set_aside('c:' .. args.group, task.gen) then
  set_aside('f:' .. args.group, task.gen)
end
-- A cancelled block or group is no longer stopping once one of its tasks is resumed.
for kind, tag in frames(how == 'resume' and task.scopes or '') do
  local key = PREFIX .. 'f:' .. tag
  local flag = (kind == 'b' or kind == 'g') and get(key)
  if flag then
    flag.resumed = true
    call('SET', key, cjson.encode(flag), 'PX', call('PTTL', key) + 1)
  end
end

-- Then the steps that wait on it.
for _, step in ipairs(args.steps or {}) do
  local old, old_json = load(step.tag)
  if old and old.attempt == args.attempt and old.state == 'running' then
    -- The sender is being replaced by a workflow, whose last step takes over its id.
    if old.called and not old.unsent then displace(old, step) end
    old.unsent, old.gen, old.own = true, old.gen + 1, nil
    forget_progress(old)
    classify(old, step)
    rename(old, step)
    save(old)
  elseif not old or (reopens and final(old)
      and (reopened[1] == task.id or (old.origin ~= args.origin and not args.replaces))) then
    if old then
      reopened[#reopened + 1], task.since, before[step.tag] = step.id, now, old_json
      discard_message(old)
    end
    step.origin, step.since, step.eta = args.origin, task.since, task.eta
    save(unsent(step))
    promote(step.tag, step.chain)
  else
    if old.since then task.since = math.max(task.since or 0, old.since) end
    if reopens and not args.replaces and old.unsent and not final(old) and not old.shared
        and (earlier or old.origin ~= args.origin) then
      old.shared, before[step.tag] = true, old_json
      save(old)
    end
  end
end
for group, chain in pairs(args.aliases or {}) do
  local ttl = ttl_of({state = 'queued', deadline = task.deadline, eta = task.eta})
  call('SET', PREFIX .. 'a:' .. group, chain, 'PX', ttl)
  promote(group, chain)
end
if args.more then
  return reply({since = task.since, before = next(before) and before,
                reopened = reopened[1] and reopened or nil})
end

-- Last, its own record.
local displaces = live and not rec.unsent and (reopens or rec.called)
if rec.unsent and how ~= 'call' then
  -- What the workflow's first send knew, this step's sender may not: it may lack a header.
  if args.bare then task.scopes, task.labels, task.since = rec.scopes, rec.labels, rec.since end
  if rec.deadline then task.deadline = math.min(rec.deadline, task.deadline or NEVER) end
end
if rec.since then task.since = math.max(rec.since, task.since or 0) end
local gen, own = math.max(task.gen, rec.gen + 1), args.same and rec.own or task.own
for _, field in ipairs({'tag', 'id', 'scopes', 'chain', 'root', 'deadline', 'eta', 'expires',
                        'labels', 'queue', 'parent_id', 'root_id', 'group_id', 'quiet'}) do
  rec[field] = task[field]
end
-- The live attempt must still hear of the cancels that a caller's new send forgets.
rec.called = rec.state == 'running' and how == 'call' or nil
if rec.called then rec.next_since = task.since else rec.since, rec.next_since = task.since, nil end
rec.gen, rec.own, rec.unsent, rec.origin, rec.exposed, rec.shared = gen, own, nil, nil, nil, nil
classify(rec, task)
rename(rec, task)
promote(rec.tag, rec.chain)

local ending = how ~= 'seen' and (how == 'step' or not rec.plain) and refusal(rec)
if ending and how == 'retry' then return reply({verdict = 'refuse', ending = ending}) end
if how == 'retry' and not args.same or how == 'call' and rec.attempts and not rec.called then
  forget_progress(rec, earlier)
end
if ending and rec.state == 'queued' then
  decide(rec, ending)
  rec.undelivered = nil
else
  ending = nil
end
local left = displaces and displace(cjson.decode(json), task, not ending and how ~= 'seen') or {}
if left.state == 'queued' then rec.stand_in = left.tag end
if earlier and how == 'call' then set_aside('k:' .. rec.tag, earlier) end
if rec.plain and not ending then discard_message(rec) else keep_message(rec) end
if earlier or args.steps or ending or not rec.plain then save(rec) end
return reply({verdict = ending and 'refuse' or 'send', gen = gen, since = task.since,
              deadline = rec.deadline, plain = rec.plain, supersedes = rec.called and rec.owner,
              displaced = left.lease and left.tag,
              record = ending and rec or nil, before = next(before) and before,
              reopened = reopened[1] and reopened or nil})
