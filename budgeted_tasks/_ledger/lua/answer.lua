-- Answer what a script in another partition has asked.
-- args: asks, as `ask` has noted them. Reply: answers, by the same keys; false for "none".
local ANSWERS = {
  admit = HISTORY.admit,
  learn = HISTORY.learn,
  row = function(asked) return find(asked.tag, asked.send, asked.try) end,
  live = function(asked) return call('EXISTS', PREFIX .. 'm:' .. asked.tag) == 1 end,
  used = function(asked) return is_used_here(asked.tag) end,
  effect = function(asked)
    local effect = effect_of(asked.tag)
    return effect and {state = effect.state, key = effect.key}
  end,
  -- Whether another send has had this group's id. Its members may all be in other partitions, so
  -- the first send to ask leaves its name here.
  reused = function(asked)
    local key = PREFIX .. 'c:' .. asked.tag
    if call('EXISTS', key) == 1 then return call('HGET', key, 'send') ~= asked.send end
    call('HSET', key, 'send', asked.send)
    outlast(key, FLAG_RETENTION)
  end,
}
local answers = {}
for key, asked in pairs(args.asks) do answers[key] = ANSWERS[asked.kind](asked) or false end
return reply({answers = answers})
