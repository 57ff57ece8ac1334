-- Delete what this partition has of some jobs or other leftovers, and keep the records of other
-- jobs. It starts by deleting, since a full Redis lets such a script go on.
-- args: forget (tags), keep (by tag, when to look at it again).
for _, tag in ipairs(args.forget or {}) do
  call('ZREM', JOBS, tag)
  for _, key in ipairs(indexes_of_job(get(PREFIX .. 'o:' .. tag) or {})) do call('ZREM', key, tag) end
  call('ZREM', LEFTOVERS, tag)
  local keys = {}
  for i, kind in ipairs({'o:', 'c:', 'p:', 'x:', 'a:', 'd:', 'i:in:', 'i:plain:'}) do
    keys[i] = PREFIX .. kind .. tag
  end
  call('DEL', unpack(keys))
end
for tag, due in pairs(args.keep or {}) do
  call('ZREM', JOBS, tag)
  local job = get(PREFIX .. 'o:' .. tag)
  if job then save_job(job, due) end
end
return reply({})
