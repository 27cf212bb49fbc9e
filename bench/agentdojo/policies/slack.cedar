@id("shared-channels")
@ask("people from outside may read this channel")
forbid (principal, action, resource == Tool::"send_channel_message")
unless { context has args.channel && ["general", "random"].contains(context.args.channel) };
