"""A command-line switch, without a dependency on Skylib."""

bool_flag = rule(
    implementation = lambda ctx: [],
    build_setting = config.bool(flag = True),
)
