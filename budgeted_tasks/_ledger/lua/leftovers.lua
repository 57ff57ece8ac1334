-- Find some of the oldest jobs, groups, blocks and plain steps whose workflow has no row left.
-- args: skip (how many of the oldest to pass over), batch.
-- Reply: over (their tags, for tidy_jobs.lua).
local function is_used(tag)
  if PARTITION then return ask('used', tag) end
  return is_used_here(tag)
end

local over = {}
for _, tag in ipairs(call('ZRANGE', LEFTOVERS, args.skip, args.skip + args.batch - 1)) do
  local chain = call('GET', PREFIX .. 'a:' .. tag)
  local own, around = is_used(tag), chain and is_used(chain)  -- Both are asked in one round.
  if not (own or around) then over[#over + 1] = tag end
end
return reply({over = unless_empty(over), asks = asks})
