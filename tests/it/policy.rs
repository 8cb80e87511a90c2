//! Rules, output caps and the check of arguments.

use serde_json::{Value, json};

use crate::support::*;

pub fn rule(id: &str, resource: &str, decision: &str, more: &str) -> String {
    format!("[[rule]]\nid = '{id}'\nresource = '{resource}'\ndecision = '{decision}'\n{more}\n")
}

#[tokio::test]
async fn deny_beats_approval_beats_allow_and_what_is_never_allowed_is_not_listed() {
    let rules = [
        rule("all", "mcp://a/e*", "allow", ""),
        rule(
            "big",
            "mcp://*/echo",
            "require_approval",
            "when = 'arguments.n > 10'",
        ),
        rule("huge", "mcp://a/echo", "deny", "when = 'args.n > 100.5'"),
        rule("bob", "mcp://a/hold", "allow", "callers = ['bob']"),
    ];
    let rig = Rig::guarded(
        Script::modern(),
        &format!(
            "[policy]\ndefault = 'deny'\ncapabilities_tool = true\n{}",
            rules.concat()
        ),
        "",
    )
    .await;
    let call = |arguments| rig.client.call_with("a__echo", arguments);
    assert_eq!(call(r#"{"n":10}"#).await.said(), "a/echo");
    call(r#"{"n":10.5}"#).await.refusal("approval_required");
    assert_eq!(
        call(r#"{"n":101}"#).await.refusal("policy_denied")["rule"],
        "huge"
    );
    for unevaluable in ["{}", r#"{"n":"1"}"#] {
        call(unevaluable).await.refusal("policy_denied");
    }
    for ambiguous in [r#"{"n":101,"n":1}"#, r#"{"n":1,"N":101}"#] {
        call(ambiguous).await.refusal("argument_validation_error");
    }
    call(r#"{"n":101}"#)
        .edit("arguments", "Arguments")
        .await
        .refusal("argument_validation_error");
    rig.client.call("a__hold").await.refusal("policy_denied");
    assert_eq!(rig.upstream.calls(), 1);

    assert_eq!(rig.client.tools().await, ["a__echo", "weir_capabilities"]);
    assert!(rig.client.prompts().await.is_empty() && rig.client.resources().await.is_empty());
    let bob = rig.client.bearing(BOB);
    assert_eq!(bob.at("/mcp/a").tools().await, ["echo", "hold"]);
    let expected = json!({"caller": "bob", "allowed": ["a__hold"], "needs_approval": [], "depends_on_arguments": ["a__echo"]});
    assert_eq!(
        bob.call("weir_capabilities").await.result()["structuredContent"],
        expected
    );

    let explained = rig
        .weir
        .setup()
        .json("explain", &["alice", "a__echo", r#"{"n":50}"#])
        .await;
    assert_eq!(
        (&explained["decision"], &explained["rule"]),
        (&json!("require_approval"), &json!("big"))
    );
    rig.reload(callers().1).await;
    assert_eq!(call(r#"{"n":101}"#).await.said(), "a/echo");
}

#[tokio::test]
async fn no_route_gets_round_a_rule() {
    let rules = rule("no", "mcp://a/echo", "deny", "")
        + &rule("no-greeting", "mcp://a/greet", "deny", "")
        + &rule("no-root", "mcp://a/file:///users/root*", "deny", "");
    for pairing in PAIRINGS {
        let rig = Rig::pairing(pairing, &rules).await;
        let alone = rig.client.at("/mcp/a");
        for post in [
            rig.client.call("a__echo"),
            alone.call("echo"),
            alone.call("ECHO"),
            alone.call("echo "),
        ] {
            post.await.refusal("policy_denied");
        }
        let spellings = [
            "file:///users/root",
            "FILE:///users/%72oot",
            "file://localhost/users//root",
            "file:/users/./root?x",
            r"file:///users\root",
            "file:///users/x/../root",
            "file:///users/%2572oot",
        ];
        for uri in spellings {
            alone.read(uri).await.failure("policy_denied");
            rig.client
                .read(&format!("mcp://a/{uri}"))
                .await
                .failure("policy_denied");
        }
        rig.client.prompt("a__greet").await.failure("policy_denied");
        rig.client
            .complete(prompt_completion("a__greet"))
            .await
            .failure("policy_denied");
        assert_eq!(
            alone.ask("x/call").await.messages()[0]["error"]["code"],
            METHOD_NOT_FOUND
        );
        if pairing.0 == Era::Legacy {
            alone
                .request("resources/subscribe", json!({"uri": spellings[0]}))
                .await
                .failure("policy_denied");
            let batch = json!([request(1, "tools/call", json!({"name": "a__echo"}))]);
            rig.client
                .session_of(LEGACY[2])
                .await
                .send(&batch)
                .await
                .refusal("policy_denied");
        }
        let governed = [
            "tools/call",
            "resources/read",
            "prompts/get",
            "completion/complete",
            "resources/subscribe",
            "x/call",
        ];
        assert!(
            governed
                .iter()
                .all(|method| rig.upstream.received(method).is_empty())
        );
        alone.read("file:///users/ann").await.result();
    }
}

#[tokio::test]
async fn a_task_goes_on_under_the_rules_of_its_tool() {
    let rig = Rig::scripted(
        Script::modern().holding("tasks/get"),
        "[[rule]]\nid = 'cap'\nresource = 'mcp://a/hold'\noutput_max_bytes = 3",
    )
    .await;
    let client = rig.client.declaring(json!({"extensions": {TASKS: {}}}));
    let (pending, call) = client.hold(&rig.upstream).await;
    call.result(json!({"resultType": "task", "taskId": "t"}));
    let get = client.request(
        "tasks/get",
        json!({"taskId": pending.answer().await.result()["taskId"]}),
    );
    let pending = get.clone().start();
    rig.upstream
        .held()
        .await
        .result(json!({"taskId": "t", "result": saying("abcdef")}));
    assert_eq!(
        pending.answer().await.result()["result"]["content"][0]["text"],
        "abc"
    );
    rig.reload(&rule("no", "mcp://a/hold", "deny", "")).await;
    get.clone().await.failure("policy_denied");
    rig.reload("expose_tools = ['echo']").await;
    get.await.error(200, INVALID_PARAMS);
}

#[tokio::test]
async fn a_key_in_another_letter_case_does_not_get_round_a_condition() {
    let when = r#"when = """has(args.force) || ('opts' in args && 'dry' in args['opts'])
        || (has(args.steps) && args.steps.exists(step, has(step.sudo)))""""#;
    let rig = Rig::scripted(Script::modern(), &rule("no", "*", "deny", when)).await;
    for arguments in [
        r#"{"Force":true}"#,
        r#"{"OPTS":{"dry":1}}"#,
        r#"{"opts":{"Dry":1}}"#,
        r#"{"steps":[{"ſudo":1}]}"#,
    ] {
        let answer = rig.client.call_with("a__echo", arguments).await;
        answer.refusal("argument_validation_error");
    }
    let elsewhere = rig
        .client
        .call_with("a__echo", r#"{"tags":{"Force":1},"Dry":1}"#);
    assert_eq!(elsewhere.await.said(), "a/echo");

    rig.reload("[audit]\nfile = 'audit'").await;
    let hidden = rig.client.request(
        "tools/call",
        json!({"name": "a__echo", "Arguments": {"n": 1}}),
    );
    hidden.await.refusal("argument_validation_error");
}

#[tokio::test]
async fn the_spellings_of_a_uri_share_one_rate_limit() {
    let limit = "[[rate_limit]]\ncalls = 1\nper = '1h'\nby = 'tool'";
    let rig = Rig::scripted(Script::modern(), limit).await;
    let client = rig.client.at("/mcp/a");
    client.read("file:///x?1").await.result();
    for uri in ["file:///x?2", "FILE:///%78", "file://localhost//x/"] {
        assert!(
            client.read(uri).await.body.contains("rate_limited"),
            "{uri}"
        );
    }
    client.read("file:///y").await.result();
}

#[tokio::test]
async fn conditions_see_claims_and_annotations() {
    let (authority, weir) = (Authority::start().await, Weir::start("").await);
    let tools = [
        json!({"name": "read", "annotations": {"readOnlyHint": true}}),
        json!({"name": "wipe"}),
    ];
    let upstream = Upstream::start(
        "a",
        Script::modern().with(|script| script.tools = tools.map(|tool| tool.to_string()).into()),
    );
    let rules = rule(
        "ops",
        "*",
        "deny",
        r#"when = "annotations.destructiveHint && !('ops' in claims.teams)""#,
    );
    weir.reload_public(&format!(
        "{}{rules}[[auth.issuer]]\nurl = '{}'\nallow = ['*']",
        upstream.config(""),
        authority.url
    ))
    .await;
    for (teams, expected) in [("ops", &["a__read", "a__wipe"][..]), ("web", &["a__read"])] {
        let client = Client::new(&weir)
            .bearing(&authority.mint(json!({"aud": weir.url("/mcp"), "teams": [teams]})));
        assert_eq!(client.tools().await, expected);
        assert_eq!(
            client.call("a__wipe").await.result()["isError"] == true,
            teams == "web"
        );
        client
            .at("/mcp/a")
            .call("unlisted")
            .await
            .error(200, INVALID_PARAMS);
    }
}

#[tokio::test]
async fn a_cut_result_is_valid_says_so_and_holds_no_part_of_a_secret() {
    let tool = json!({"name": "hold", "inputSchema": {"type": "object"}, "outputSchema": {"type": "object"}});
    let config = "[[rule]]\nid = 'cap'\nresource = '*'\noutput_max_bytes = '11B'\noutput_max_lines = 2\n[[redact]]\npattern = 'secret-[0-9]{6}'\nreplacement = '#'";
    let rig = Rig::scripted(
        Script::modern().with(|script| script.tools = vec![tool.to_string()]),
        config,
    )
    .await;
    assert_eq!(
        rig.client.ask("tools/list").await.result()["tools"][0]["outputSchema"],
        Value::Null
    );
    let long = "é".repeat(100 * KIB);
    for (text, kept) in [
        (&*long, "ééééé"),
        ("a\nb\nc", "a\nb\n"),
        ("ab secret-123456 cdefghij", "ab # cdefgh"),
        ("short", "short"),
    ] {
        let (pending, call) = rig.hold().await;
        call.result(json!({"content": [{"type": "text", "text": text}], "structuredContent": {}}));
        let result = pending.answer().await.result();
        let is_cut = text != "short";
        assert_eq!(result["content"][0]["text"], kept);
        assert_eq!(
            (
                result["_meta"]["weir/truncated"] == true,
                result["structuredContent"].is_null()
            ),
            (is_cut, is_cut)
        );
        assert_eq!(
            result["content"][1]["text"]
                .as_str()
                .is_some_and(|note| note.contains("cut")),
            is_cut
        );
    }
    let (pending, call) = rig.hold().await;
    call.result(format!(
        r#"{{"content":[{{"x":NaN,"type":"text","text":"{long}"}}]}}"#
    ));
    pending.answer().await.failure("upstream_protocol_error");
}

#[tokio::test]
async fn arguments_are_checked_against_the_schema_and_never_quoted() {
    let schema = json!({"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}, "s": {"pattern": "^(?!x)a"}}});
    let draft7 = json!({"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"pair": {"items": [{"type": "string"}]}}});
    let remote = Upstream::modern("remote");
    let tools = [
        json!({"name": "typed", "inputSchema": schema}),
        json!({"name": "old", "inputSchema": draft7}),
        json!({"name": "bare"}),
        json!({"name": "far", "inputSchema": {"$ref": remote.url()}}),
    ];
    let rig = Rig::scripted(
        Script::modern().with(|script| script.tools = tools.map(|tool| tool.to_string()).into()),
        "validate_arguments = true",
    )
    .await;
    let deep = format!(r#"{{"n":1,"x":{}{}}}"#, "[".repeat(64), "]".repeat(64));
    for (tool, arguments, words) in [
        (
            "typed",
            r#"{"n":"hunter2"}"#,
            r#"at /n, found a string: it is not of type "integer""#,
        ),
        ("typed", r#"{"n":1,"s":"hunter2"}"#, "at /s"),
        ("typed", "{}", r#""n" is a required"#),
        ("typed", r#"{"n":"hunter2","n":1}"#, "twice"),
        ("typed", &deep, "deeper than 64"),
        ("old", r#"{"pair":[1]}"#, "at /pair/0"),
        ("bare", "{}", "no inputSchema"),
        ("far", "{}", "another document"),
    ] {
        let answer = rig.client.call_with(&format!("a__{tool}"), arguments).await;
        answer.refusal("argument_validation_error");
        assert!(
            answer.said().contains(words) && !answer.body.contains("hunter2"),
            "{answer:?}"
        );
    }
    rig.client
        .at("/mcp/a")
        .call("unlisted")
        .await
        .error(200, INVALID_PARAMS);
    assert_eq!((rig.upstream.calls(), remote.connections()), (0, 0));
    assert_eq!(
        rig.client
            .call_with("a__typed", r#"{"n": 1.0, "s": "a"}"#)
            .await
            .said(),
        "a/typed"
    );
    assert_eq!(
        rig.upstream.last("tools/call").arguments(),
        r#"{"n": 1.0, "s": "a"}"#
    );
    rig.reload("validate_arguments = true\nallow_missing_schemas = true")
        .await;
    assert_eq!(rig.client.call("a__bare").await.said(), "a/bare");
}

#[tokio::test]
async fn mistakes_in_rules_and_limits_are_named() {
    for (text, words) in [
        (rule("r", "a/echo", "deny", ""), "mcp://upstream/name"),
        (
            rule("r", "*", "deny", "when = 'argumnts.n > 1'"),
            "`argumnts`",
        ),
        (rule("r", "*", "deny", "when = 'args.n >'"), "not valid CEL"),
        (rule("r", "*", "deny", "callers = ['nobody']"), "[[caller]]"),
        (
            rule("r", "*", "require_approval", "action = 'sample'"),
            "sampling",
        ),
        (rule("r", "*", "deny", "").repeat(2), "duplicate"),
        ("[[rate_limit]]\ncalls = 1".into(), "per"),
        ("[[redact]]\npattern = 'x*'".into(), "empty text"),
        ("[store]\nurl = 'redis://127.0.0.1'".into(), "secret_env"),
    ] {
        let output = Setup::new().check(&format!("auth.anonymous = true\n{text}"));
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words),
            "{text}: {output:?}"
        );
    }
    let exists = rule(
        "r",
        "*",
        "deny",
        "when = 'args.to.exists(x, type(x) == string && x.endsWith(\"@evil\"))'",
    );
    assert!(
        Setup::new()
            .check(&format!("auth.anonymous = true\n{exists}"))
            .status
            .success()
    );
}
