// Build a template with E2B's JavaScript SDK, and print what a sandbox from it says. Its argument is a folder to copy.
import { createRequire } from "node:module";

const { Sandbox, Template, waitForFile } = createRequire(`${process.env.SDKS}/`)("e2b");

const template = Template({ fileContextPath: process.argv[2] })
  .fromImage("team/app:1")
  .setUser("root") // An ordinary user's island has no subordinate ids.
  .setEnvs({ WHO: "the template" })
  .setWorkdir("/app")
  .copy("notes", "notes")
  .runCmd("cat notes/a.txt > made")
  .setUser("user")
  .setStartCmd("touch ~/up", waitForFile("/home/user/up"));
await Template.build(template, "sdk", { cpuCount: 1, memoryMB: 256 });
const box = await Sandbox.create("sdk");
process.stdout.write((await box.commands.run("echo $WHO $(whoami) $(cat made) $(ls ~)")).stdout);
await box.kill();
