PLAIT_1.0 {
  global: plait_*;
  local: *;
};

PLAIT_1.1 {
  global: plait_group_lost_ranks; plait_request_set_timeout;
} PLAIT_1.0;

PLAIT_1.2 {
  global: plait_deadline_ns; plait_group_key;
} PLAIT_1.1;

PLAIT_1.4 {
  global: plait_group_on_device_failure;
} PLAIT_1.2;

PLAIT_1.5 {
  global: plait_set_thread_pool;
} PLAIT_1.4;

PLAIT_1.6 {
  global:
    plait_group_admit; plait_group_join; plait_group_listen; plait_group_merge; plait_group_waiting;
} PLAIT_1.5;
