-- How an id passes from one send to the next. Celery has one result for each id, so only the send
-- that holds the id may store one.
local function tell(row, news)
  news.attempt = row.attempt.id
  call('PUBLISH', CHANNEL .. row.holder, cjson.encode(news))
end

-- Ends a send that has no id and can get none. It is settled like any other, for its steps' sake.
-- `is_sent`: it has waited for the id, with its message in the broker.
local function give_up(row, is_sent)
  if row.outcome then return end
  if row.try == 0 and not row.kept then return remove(row) end
  local is_queued = is_sent and row.try > 0 and row.copy ~= row.try  -- Or a worker has parked it.
  conclude(row, displaced(row))
  row.undelivered = row.undelivered or is_queued or nil
  save(row)
end

-- Gives the id to a send that was aside. `cleared`: its sender has deleted the earlier result.
local function take_id(row, cleared)
  local old = load(row.tag)
  if old then
    if old.next == row.send or not old.outcome then row.attempts = old.attempts end
    local passed_over = old.next and old.next ~= row.send and find(row.tag, old.next)
    if passed_over then give_up(passed_over, true) end
    unsave(old)
    row.reviews, row.first = old.reviews, old.first
    old.aside, old.next, old.reserved = true, nil, nil
    if old.outcome then save(old) else give_up(old) end
  end
  unsave(row)
  row.aside, row.follows, row.created = nil, not cleared or nil, now
  if row.try > 0 and not row.outcome then queue(row) end
  save(row)
end

-- Asks for the id on behalf of a send that is aside. Returns "taken"; or "behind" or "wait" if an
-- attempt has it, by whether that attempt knows to store no result; or "wait" or "clear" if the
-- earlier result must be deleted first, which `force` skips.
local function claim(row, force, cleared)
  local old = load(row.tag)
  if old and (is_under_way(old) or (old.next == row.send and old.phase ~= 'done')) then
    if old.next ~= row.send then
      local passed_over = old.next and find(row.tag, old.next)
      if passed_over then give_up(passed_over, true) end
      old.next = row.send
      save(old)
      if old.phase == 'running' then tell(old, {superseded = true}) end
    end
    local may_store = old.phase == 'settling' or (is_under_way(old) and not old.attempt.knows)
    return may_store and 'wait' or 'behind'
  end
  if not force then
    -- The earlier ending's hooks come first, if there is a worker to call them.
    -- A step that took another's ending has its result stored by whoever settles that one.
    local source = old and old.outcome and old.outcome.source and peek(old.outcome.source, old.send)
    local settling = (old and old.phase == 'settling') or (source and source.phase == 'settling')
    local pulse = settling and get(PREFIX .. 'pulse')
    return pulse and now < pulse.at + LEASE / 3 and 'wait' or 'clear'
  end
  take_id(row, cleared)
  return 'taken'
end

-- The last move. The id goes to the send that has waited for it.
local function retire(row)
  move(row, 'done')
  row.outcome.raised = nil
  save(row)
  local successor = row.next and find(row.tag, row.next)
  if successor and not successor.outcome then
    take_id(successor)
  elseif successor and successor.outcome.source and successor.phase == 'done' then
    -- A step that took another's ending while it waited. Its caller is yet to get that.
    move(successor, 'settling')
    take_id(successor)
  elseif row.next then
    row.next = nil
    save(row)
  end
end

-- For a step that has ended already: the task before it has now sent it, or never will.
local function stop_waiting(row)
  if not row.origin then return end
  row.origin = nil
  save(row, true)
end

-- A row for a send or a step that has none. A sender may know a task only by its name, and then
-- the workers have said what kind it is.
local function classify(row, fields)
  local kind = fields.kind or call('HGET', PREFIX .. 'names', fields.name) or 'plain'
  row.kind = kind ~= 'budgeted' and kind or nil
end

local function new_row(fields, send)
  fields.v, fields.send, fields.phase, fields.created = 2, send, 'waiting', now
  fields.try = fields.try or 0
  classify(fields, fields)
  return fields
end
