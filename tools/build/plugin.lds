{
  global: plait_plugin_entry;
  local: *;
};
