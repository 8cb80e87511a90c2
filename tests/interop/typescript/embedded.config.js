// For the JavaScript that is built into weir. The compiler checks its names and types.
import js from "@eslint/js";

export default [js.configs.recommended, { rules: { "no-undef": "off" } }];
