-- Record a send of a task, or the next try of one, with the steps that wait on it.
-- args: task (a row's fields), send, how, steps (their fields), aliases (from a group to its
--       chain), only_steps (more are to come), attempt (the sender's), replaces (it takes the
--       sender's place), again (it has run before), bare (no header came), detached,
--       unrecorded (it was sent in an outage, and only its redelivery says that it has run),
--       group (which it opens), aside (an earlier call said so),
--       workflow (see `workflow_of`), joins_by_id (chords read results from under their ids),
--       within (the chain of the sender that it replaces),
--       traits (what the sender takes the workers to have said of the task). ARGV 5, 6: its message.
-- how: "call" a caller's send; "step" the next step of a workflow; "retry" by the live attempt;
--      "resend" by the holder of a row that is `resending`; "seen" a message that has no row.
-- Reply: verdict, and for the header: send, try, since, deadline.
--   "send": with `aside` if an id was used before, so that claim.lua must follow; with `plain`.
--   "refuse": it may not start; with its row, or for a retry, the outcome that stops the attempt.
--   "drop": it is not wanted.  "conflict": `id` is live in another workflow.  "traits": the true ones.
--   "steps": with only_steps, they are recorded and the rest may follow. In a partition other than
--   the task's, only steps and aliases are recorded.
--   "whole": give the whole message, since it takes the place of one that may have to be sent again.
--   "keeps": it follows a resumable task, so its header must say so and its message be whole.
local task, how, send = args.task, args.how, args.send
if args.traits and is_here(task.tag) then
  local traits = call('HGET', PREFIX .. 'traits', task.name) or ''
  if traits ~= args.traits then return reply({verdict = 'traits', traits = traits}) end
end

local row = find(task.tag, send, task.try)
local aside = args.aside

local function answer(verdict)
  return reply({verdict = verdict, send = row.send, try = row.try, since = row.since, aside = aside,
                deadline = row.deadline, plain = row.kind == 'plain' or nil,
                ended = verdict == 'refuse' and shown(row) or nil})
end

-- A cancel that came before its id was known belongs to the id's chain.
local function promote(tag, chain)
  local flag = chain and call('GET', PREFIX .. 'f:' .. tag)
  if flag then share('f:' .. chain, flag, call('PTTL', PREFIX .. 'f:' .. tag) + 1) end
end

-- Whether an earlier send has the id. One whose row has expired may have left a cancel behind: that
-- is marked `used`, unlike a cancel that came early and is meant for this send.
local function was_used(fields)
  local old, key = load(fields.tag), PREFIX .. 'f:' .. fields.tag
  local flag = not old and get(key)
  if not flag then return old ~= nil end
  promote(fields.tag, fields.chain)
  for _, request in ipairs(requests_in(flag)) do
    if request.used then task.since, aside = math.max(task.since or 0, request.at + 1), true end
    request.used = true
  end
  call('SET', key, cjson.encode(flag), 'PX', call('PTTL', key) + 1)
  return false
end

local function cancel_of_replaced()
  if not args.within then return nil end
  local _, last = string.find(task.scopes or '', 'c' .. args.within, 1, true)
  return cancel_of({tag = args.within, scopes = string.sub(task.scopes or '', 1, last or -1),
                    outer = task.outer, since = task.since})
end

local function forget_cancels()
  aside = true
  if cancel_of(task, true) or cancel_of_replaced() then return end  -- Those around it still hold.
  local cancel = cancel_of(task)
  task.since = math.max(task.since or 0, now, cancel and cancel.latest + 1 or 0)
end

-- Whether a chord has yet to read a member's result from under its id.
local function is_awaited(member)
  local may_have_one = member.outcome and member.outcome.state == 'completed'
    or (not member.outcome and (member.try > 0 or is_under_way(member)))
  if not (args.joins_by_id and may_have_one and member.group_id and member.waited) then return false end
  if refusal(member) and not member.outcome then return false end
  local before, last_step  -- The scope around a chord's members is named by its body's last step.
  for kind, tag in frames(member.scopes) do
    if kind == 'g' then last_step = before end
    before = tag
  end
  local body = last_step and peek(last_step, member.send, 0)
  return body and body.try == 0 and not body.outcome and not refusal(body)
end

-- The live send, if any, that has an id or is about to claim it, and is not stopping.
local function rival_for(tag)
  local old = load(tag)
  for _, other in ipairs({old and old.reserved or false, old and old.next or false}) do
    local next = other and other ~= send and find(tag, other)
    if next and not next.outcome and (other == old.next or now < next.created + 6 * LEASE)
        and not refusal(next) then
      return next
    end
  end
  return old and (not old.outcome and not refusal(old) or is_awaited(old)) and old or nil
end

local function reserve(new)
  local old = load(new.tag)
  new.aside = aside
  if old then
    old.reserved = send
    -- A chord's member that is stopping may yet complete. Its chord would read this send's result.
    if args.joins_by_id and old.group_id and old.waited and is_under_way(old) then old.cut = true end
    save(old)
  end
end

-- A chord's members that have no token arrive one by one, maybe after the body has been stopped.
-- They are of the send that has the body, unless this very member has come before.
local function joins(step)
  local workflow, body = workflow_of(send), load(step.tag)
  if not (workflow and body and workflow_of(body.send) == workflow) then return false end
  local old = peek(task.tag, '')
  return not (old and old.send ~= send and workflow_of(old.send) == workflow)
end

-- Whether an earlier send has had the id of the group that this one opens, and is over.
local function reopens_a_group()
  local key = PREFIX .. 'c:' .. args.group
  local reused = PARTITION and ask('reused', args.group, {send = send})
    or (not PARTITION and call('EXISTS', key) == 1 and call('HGET', key, 'send') ~= send)
  return reused and not has_live_members(args.group)
end

-- The row is about to describe the task that replaces this one.
local function note_replacement(old, new)
  if new.kind == 'plain' then return end
  local first = old.replaced or old
  old.replaced = {name = first.name, parent_id = first.parent_id, attempts = old.attempts}
end

-- Whether the task's workflow replaces its sender, whose row this is. One that was sent in an outage
-- says so only by having its own parent among its steps.
local function is_replaced(own)
  if how ~= 'seen' then return args.replaces and is_run_by(own, args.attempt) end
  return own.id == task.parent_id and own.try == own.ran and own.try <= task.try
    and (own.phase == 'running' or own.phase == 'ready') and not own.attempt.dead
end

-- So that a cancel of an id that has no row finds its chain.
local function lead_to(chain, tag, ttl)
  call('SET', PREFIX .. 'a:' .. tag, chain, 'PX', ttl)
  note_leftover(tag, chain)
end

local function record_steps()
  local fresh = {}
  for _, step in ipairs(args.steps or {}) do
    local own = find(step.tag, send, not (args.replaces or joins(step)) and task.try or 0)
    if own and is_replaced(own) then
      -- A workflow replaces the sender, and its last step takes over the sender's row.
      note_replacement(own, step)
      own.try, own.own, own.progress, own.confirmed = 0, nil, nil, nil
      classify(own, step)
      if own.kind ~= 'plain' then own.name = step.name end
      if own.phase == 'ready' then
        discard_message(own)
        move(own, 'waiting')
      end
      save(own)
    elseif own then
      if own.since then task.since = math.max(task.since or 0, own.since) end
      if step.keeps and not own.keeps then
        own.keeps = true
        save(own)
      end
    elseif not rival_for(step.tag) then
      fresh[#fresh + 1] = step
    elseif how ~= 'seen' then
      return step.id
    end
  end
  for _, step in ipairs(fresh) do
    if was_used(step) then forget_cancels() end
  end
  for _, step in ipairs(fresh) do
    step.origin, step.since, step.eta, step.route = task.tag, task.since, task.eta, task.route
    reserve(new_row(step, send))
    save(step)
  end
  for group, chain in pairs(args.aliases or {}) do
    promote(group, chain)
    lead_to(chain, group, ttl_of(task))
  end
end

-- A plain task has no row once it is sent.
local function leave_to_celery()
  if row.chain then lead_to(row.chain, row.tag, ttl_of(row)) end
  if row.resumed then call('SET', PREFIX .. 'q:' .. row.tag, row.resumed, 'PX', ttl_of(row)) end
  if row.joins then call('DEL', PREFIX .. 'h:' .. row.tag) end
  if filed[row] then
    remove(row)
  elseif row.job and how == 'step' then
    forget_found(row, row.job)
  end
  return answer('send')
end

local function enqueue()
  local plain = row.kind == 'plain' and not row.attempts
  local refused = how ~= 'seen' and (how == 'step' or not plain) and refusal(row)
  if plain and not refused then return leave_to_celery() end
  keep_message(row)
  if row.aside then
    refused = nil  -- It is judged when it gets its id.
  elseif refused then
    refused.at_send = row.parent_id and true
    conclude(row, refused)
    row.undelivered, row.due = nil, now + 2000  -- Its sender stores the ending first.
  elseif row.phase == 'waiting' then
    move(row, 'ready')
  end
  save(row)
  return answer(refused and 'refuse' or 'send')
end

local function steps_recorded(conflict)
  if conflict then return reply({verdict = 'conflict', id = conflict}) end
  return reply({verdict = 'steps', send = send, since = task.since, aside = aside})
end

if row then
  send = row.send
elseif send == '' then
  send = '~' .. task.try .. (args.workflow and '.' .. args.workflow or '')
end
if PARTITION then  -- Whatever other partitions must say is asked before anything changes.
  local rival = not row and rival_for(task.tag)
  if rival then is_awaited(rival) end
  if not row and args.group then reopens_a_group() end
  for _, step in ipairs(args.steps or {}) do
    rival_for(step.tag)
    joins(step)
  end
  if asks then return reply({asks = asks}) end
  if not is_here(task.tag) then return steps_recorded(record_steps()) end
end

-- A chord's `chord_unlock` from before a resume may still be at work, beside the new one. In an
-- outage it sends the body without asking.
if how == 'step' or (how == 'seen' and row and not args.bare) then
  local resumed = row and row.resumed or (not row and tonumber(call('GET', PREFIX .. 'q:' .. task.tag)))
  if resumed and (task.since or 0) < resumed then return reply({verdict = 'drop'}) end
end
if how == 'step' and row and row.keeps and not task.keeps then return reply({verdict = 'keeps'}) end

if not row then
  -- A new send.
  local old, rival = load(task.tag), rival_for(task.tag)
  row = new_row(task, send)
  row.queued, row.amnesia = row.try, args.again
  if args.again and args.unrecorded and ((get(PREFIX .. 'pulse') or {}).first or NEVER) < row.try then
    -- Redis has not come back empty since, so it has never had a row. If that was evicted instead,
    -- an effect that may have been too is still in doubt.
    row.amnesia, row.first = nil, 0
  end
  local conflicts = rival and (rival.try == 0 or (rival.waited and row.waited) or is_awaited(rival))
  if conflicts and how == 'call' then return reply({verdict = 'conflict', id = row.id}) end
  if conflicts or (old and (how == 'step' or (how == 'seen' and row.try < (old.queued or 0)))) then
    -- It is too late to refuse, and the id is another send's.
    if how == 'seen' then record_steps() end  -- So that they take its ending, whatever ids they have.
    if args.only_steps then return steps_recorded() end
    row.aside = true
    keep_message(row)
    give_up(row)
    return reply({verdict = 'drop'})
  end
  if (old or (not args.only_steps and was_used(row))) and row.kind ~= 'plain' then forget_cancels() end
  if args.group and reopens_a_group() then forget_cancels() end
  local conflict = record_steps()
  if conflict or args.only_steps then return steps_recorded(conflict) end
  if row.kind ~= 'plain' then reserve(row) end
  return enqueue()
end

-- The next try of a send that has a row.
if row.try == task.try then  -- This very call, repeated after a lost reply.
  aside = row.aside
  return answer(not row.outcome and 'send' or (row.attempts or row.aside) and 'drop' or 'refuse')
elseif row.outcome then
  if (how == 'step' or how == 'seen') and row.try == 0 and task.keeps and ARGV[5] and not row.aside then
    -- It was stopped while a plain task before it ran on. A resume goes on from this message.
    keep_message(row)
    row.handed, row.keeps, row.waited = true, true, task.waited
    save(row)
  end
  stop_waiting(row)
  return reply({verdict = 'drop'})
elseif how == 'retry' then
  revive(row, args.attempt, args.worker)
  if not is_run_by(row, args.attempt) then return reply({verdict = 'drop'}) end
  if row.copy and args.kept ~= 'whole' and not args.only_steps then return reply({verdict = 'whole'}) end
elseif how == 'resend' or how == 'seen' then
  if (how == 'resend' and row.phase ~= 'resending') or (how == 'seen' and task.try < row.try) then
    return reply({verdict = 'drop'})
  end
elseif row.try > 0 then
  return answer('send')  -- The step before it ran twice. Of two copies of one try, one runs.
elseif row.attempts and row.parent_id == task.parent_id then
  return reply({verdict = 'drop'})  -- Likewise, and a workflow has replaced the first copy.
end

if row.try == 0 then
  -- What the workflow's first send knew, this step's sender may not: it may lack a header.
  for field in string.gmatch(args.bare and 'scopes outer labels job job_id' or '', '%S+') do
    task[field] = row[field]
  end
  if row.deadline and not args.detached then take_deadlines(task, row) end
end
if row.since then task.since = math.max(row.since, task.since or 0) end
if how == 'retry' then
  task.own = not args.replaces and row.own or nil
  local refused = refusal(task)
  if refused then return reply({verdict = 'refuse', outcome = refused}) end
end
local conflict = record_steps()
if conflict or args.only_steps then return steps_recorded(conflict) end

if how == 'retry' and args.replaces then
  note_replacement(row, task)
  row.own, row.progress, row.confirmed = nil, nil, nil
end
for field in string.gmatch([[scopes outer chain root deadline limits eta expires labels queue since
    parent_id root_id group_id job job_id quiet waited keeps route]], '%S+') do
  row[field] = task[field]
end
row.try, row.own, row.origin = math.max(task.try, row.try + 1), row.own or task.own, nil
row.queued = row.queued or row.try
if row.replaced then row.replaced.queued = row.replaced.queued or row.try end
classify(row, task)
-- A budgeted task that a plain one replaces stays in the ledger under its own name.
if row.kind ~= 'plain' or not row.attempts then row.name = task.name end
if row.phase == 'running' then
  keep_message(row)
  save(row)
  return answer('send')
end
aside = aside or row.aside
return enqueue()
