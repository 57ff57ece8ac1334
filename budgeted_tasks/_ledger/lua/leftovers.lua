-- Say which entries of `LEFTOVERS` nothing uses any more.
-- args: names (as shed.lua gave them).
-- Reply: over (those for tidy_jobs.lua).
local over = {}
for _, name in ipairs(args.names) do
  local tags, used = {string.sub(name, 1, 12), #name > 12 and string.sub(name, 13) or nil}, false
  for _, tag in ipairs(tags) do used = used or is_used_here(tag) end
  for _, tag in ipairs(PARTITION and not used and tags or {}) do used = ask('used', tag) or used end
  if not used then over[#over + 1] = name end
end
return reply({over = unless_empty(over), asks = asks})
