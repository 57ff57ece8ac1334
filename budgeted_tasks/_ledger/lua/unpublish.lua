-- Take back a send that the broker did not accept.
-- args: tag, gen, before (by tag, the records as they were), origin, steps (tags), call (a
--       caller sent it), group (as in publish.lua).
-- Reply: undone (false if the message has reached a worker after all).
local rec, before = load(args.tag), args.before or {}

local function put_back(name, gen)
  local key = PREFIX .. name
  if call('EXISTS', key .. ':' .. gen) == 0 then return false end
  call('RENAME', key .. ':' .. gen, key)
  return call('PEXPIRE', key, math.max(RETENTION, DAY))
end

local undone = rec ~= nil and rec.gen == args.gen and rec.ran ~= args.gen and not final(rec)
if undone and before[args.tag] then
  local old = cjson.decode(before[args.tag])
  local left = load(stand_in(old).tag)
  put_back('j:' .. old.tag, old.gen)
  if left and left.kept then
    discard_message(rec)
    call('RENAME', PREFIX .. 'k:' .. left.tag, PREFIX .. 'k:' .. old.tag)
    left.kept, left.body = nil, nil
    remove(left)
  elseif old.body ~= rec.body or not put_back('k:' .. old.tag, old.gen) then
    -- A resume must not run the refused call's arguments.
    if args.call and final(old) then discard_message(rec) end
    old.kept, old.body = rec.kept, rec.body
  end
  save(old)
elseif undone then
  remove(rec)
end
for _, tag in ipairs(args.steps or {}) do
  local step = load(tag)
  if step and step.unsent and step.state == 'running' then  -- A replacement that never left.
    step.unsent, step.gen, step.plain = nil, step.ran, nil
    save(step)
  elseif step and step.shared then  -- Another send waits for it too.
    if before[tag] then step.shared = nil end
    save(step)
  elseif step and step.unsent and step.origin == args.origin and not final(step) then
    remove(step)
    if before[tag] then
      local old = cjson.decode(before[tag])
      old.kept, old.body = nil, nil
      save(old)
    end
  end
end
if undone and args.group then
  put_back('c:' .. args.group, args.gen)
  put_back('f:' .. args.group, args.gen)
end
return reply({undone = undone})
