-- Delete what this partition has of some jobs or other leftovers, and keep the records of other
-- jobs. It starts by deleting, since a full Redis lets such a script go on.
-- args: forget (jobs' tags), over (entries of `LEFTOVERS`), keep (by tag, when to look at it again).
local function forget(tag)
  call('ZREM', JOBS, tag)
  call('ZREM', LINGERING, 'in:' .. tag)
  for _, key in ipairs(indexes_of_job(get(PREFIX .. 'o:' .. tag) or {})) do call('ZREM', key, tag) end
  local keys = {}
  for i, kind in ipairs({'o:', 'c:', 'p:', 'x:', 'a:', 'd:', 'i:in:', 'i:plain:'}) do
    keys[i] = PREFIX .. kind .. tag
  end
  call('DEL', unpack(keys))
end

for _, tag in ipairs(args.forget or {}) do
  call('ZREM', LEFTOVERS, tag)
  forget(tag)
end
for _, name in ipairs(args.over or {}) do
  local tag = string.sub(name, 1, 12)
  if not is_used_here(tag) then  -- A task may have come since it was asked.
    call('ZREM', LEFTOVERS, name)
    -- If another chain has used the id since, that one has an entry of its own.
    local chain = call('GET', PREFIX .. 'a:' .. tag)
    if not (chain and call('ZSCORE', LEFTOVERS, tag .. chain)) then forget(tag) end
  end
end
for tag, due in pairs(args.keep or {}) do
  call('ZREM', JOBS, tag)
  local job = get(PREFIX .. 'o:' .. tag)
  if job then save_job(job, due) end
end
return reply({})
