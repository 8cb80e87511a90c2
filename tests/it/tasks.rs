//! Tasks, in the form of each era.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_task_is_followed_at_its_replica_by_its_caller_alone_even_after_a_restart() {
    for era in ERAS {
        let script = || {
            Script::of(era)
                .holding("tasks/get")
                .with(|script| script.stateful = false)
        };
        let replicas = [
            Upstream::start("a", script()),
            Upstream::start("a", script()),
        ];
        let (setup, callers) = callers();
        let urls = json!([replicas[0].url(), replicas[1].url()]);
        let weir = setup
            .start(&format!(
                "[[upstream]]\nname = 'a'\nurls = {urls}\n{callers}"
            ))
            .await;
        let connect = async |weir: &Weir, token| {
            let client = Client::new(weir).bearing(token);
            client
                .declaring(json!({"extensions": {TASKS: {}}}))
                .speaking(era)
                .await
        };

        let params = json!({"name": "a__hold", "task": {}});
        let pending = connect(&weir, ALICE)
            .await
            .request("tools/call", params)
            .start();
        let (owner, call) = tokio::select! {
            call = replicas[0].held() => (&replicas[0], call),
            call = replicas[1].held() => (&replicas[1], call),
        };
        let (created, place) = match era {
            Era::Modern => (json!({"resultType": "task", "taskId": "t1"}), "/taskId"),
            Era::Legacy => (json!({"task": {"taskId": "t1"}}), "/task/taskId"),
        };
        call.result(created);
        let id = pending
            .answer()
            .await
            .result()
            .pointer(place)
            .unwrap()
            .clone();

        let weir = weir.restart().await;
        let (alice, bob) = (connect(&weir, ALICE).await, connect(&weir, BOB).await);
        let get = |client: &Client, id: &Value| client.request("tasks/get", json!({"taskId": id}));
        get(&bob, &id).await.error(200, INVALID_PARAMS);
        get(&alice, &json!("t1")).await.error(200, INVALID_PARAMS);
        for _ in 0..8 {
            let pending = get(&alice, &id).start();
            let call = owner.held().await;
            assert_eq!(call.request.params()["taskId"], "t1");
            let link = json!({"type": "resource_link", "uri": "memo:x"});
            call.result(json!({"taskId": "t1", "result": {"content": [link]}}));
            let task = pending.answer().await.result();
            assert_eq!(task["taskId"], id);
            assert_eq!(task["result"]["content"][0]["uri"], "mcp://a/memo:x");
        }
    }
}

#[tokio::test]
async fn tasks_are_listed_only_from_a_session_that_is_the_callers_own() {
    for (config, stateful) in [("", true), ("", false), ("isolation = 'shared'", true)] {
        let script = Script::legacy()
            .holding("tasks/list")
            .with(|script| script.stateful = stateful);
        let rig = Rig::scripted(script, config).await;
        let client = rig.client.speaking(Era::Legacy).await;
        client.ask("tasks/list").await.error(200, METHOD_NOT_FOUND);
        let pending = client.at("/mcp/a").ask("tasks/list").start();
        match (config, stateful) {
            ("", true) => {
                rig.upstream
                    .held()
                    .await
                    .result(json!({"tasks": [{"taskId": "t1"}]}));
                let id = pending.answer().await.result()["tasks"][0]["taskId"].to_string();
                assert!(id.starts_with("\"weir1."), "{id}");
            }
            ("", false) => drop(pending.answer().await.failure("cannot_bridge")),
            _ => drop(pending.answer().await.error(200, METHOD_NOT_FOUND)),
        }
    }
}

#[tokio::test]
async fn the_extension_must_be_declared_and_does_not_cross_eras() {
    let rig = Rig::scripted(Script::legacy(), "").await;
    (rig.client
        .request("tasks/get", json!({"taskId": "t"}))
        .await)
        .error(400, MISSING_CAPABILITY);
    let client = rig.client.declaring(json!({"extensions": {TASKS: {}}}));
    assert_eq!(client.call("a__echo").await.said(), "a/echo");
    assert_eq!(
        rig.upstream.last("initialize").params()["capabilities"],
        json!({})
    );
}
