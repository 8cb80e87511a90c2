//! `urls`: several replicas of one server.

use crate::support::*;

#[tokio::test]
async fn calls_avoid_the_replica_that_is_busy() {
    let pair = Pair::start(Script::modern(), "").await;
    let (_pending, _call, busy) = pair.hold().await;
    for _ in 0..10 {
        pair.call().await;
    }
    assert_eq!(pair.replicas[busy].calls(), 1);
}

#[tokio::test]
async fn overlapping_calls_spread_evenly() {
    let pair = Pair::start(Script::modern(), "").await;
    assert_eq!(pair.overlap(10).await, [5, 5]);
}

#[tokio::test]
async fn a_refused_connection_moves_the_call_on() {
    for era in ERAS {
        for down in [0, 1] {
            let pair = Pair::start(Script::of(era), "").await;
            pair.call().await;
            pair.replicas[down].stop();
            pair.client.settle().await;
            for _ in 0..10 {
                pair.call().await;
            }
            assert_eq!(pair.calls().iter().sum::<usize>(), 11);
        }
    }
}

#[tokio::test]
async fn discovery_passes_over_a_replica_that_is_down() {
    let replicas = [Upstream::down("a", Script::modern()), Upstream::modern("a")];
    let pair = Pair::of(replicas, "").await;
    assert_eq!(pair.client.tools().await, ["a__echo", "a__hold"]);
}

#[tokio::test]
async fn discovery_passes_over_a_replica_that_cannot_list() {
    let sick = Script::modern().with(|s| s.failing = Some(("tools/list", 500)));
    let pair = Pair::of([Upstream::start("a", sick), Upstream::modern("a")], "").await;
    assert_eq!(pair.client.tools().await, ["a__echo", "a__hold"]);
}

#[tokio::test]
async fn a_call_that_was_sent_is_not_tried_on_another_replica() {
    let pair = Pair::start(Script::modern(), "").await;
    for fault in [Exchange::hang_up, |call: Exchange| call.status(503)] {
        let (pending, call, _) = pair.hold().await;
        fault(call);
        pending.answer().await.failure("upstream_unavailable");
    }
    assert_eq!(pair.calls().iter().sum::<usize>(), 2);
}

#[tokio::test]
async fn a_replica_whose_breaker_is_open_is_skipped() {
    let pair = Pair::start(
        Script::modern(),
        "breaker = { failures = 1, open = '1h', hide = true }",
    )
    .await;
    let (pending, call, broken) = pair.hold().await;
    call.status(500);
    pending.answer().await.failure("upstream_unavailable");

    assert_eq!(pair.overlap(5).await[broken], 1);
    assert_eq!(pair.client.tools().await, ["a__echo", "a__hold"]);
}

#[tokio::test]
async fn a_session_stays_on_its_owner_however_busy() {
    let pair = Pair::start(Script::legacy(), "").await;
    let calls = pair.overlap(6).await;
    assert!(matches!(calls, [6, 0] | [0, 6]), "{calls:?}");
}

#[tokio::test]
async fn a_legacy_server_without_sessions_is_balanced() {
    let pair = Pair::start(Script::legacy().with(|s| s.stateful = false), "").await;
    assert_eq!(pair.overlap(6).await, [3, 3]);
}

struct Pair {
    client: Client,
    _weir: Weir,
    replicas: [Upstream; 2],
}

impl Pair {
    async fn start(script: Script, config: &str) -> Self {
        let replicas = [script.clone(), script].map(|script| Upstream::start("a", script));
        Self::of(replicas, config).await
    }

    async fn of(replicas: [Upstream; 2], config: &str) -> Self {
        let urls = replicas.each_ref().map(Upstream::url);
        let table = format!("[[upstream]]\nname = 'a'\nurls = {urls:?}\n{config}");
        let weir = Weir::start(&table).await;
        weir.ready("a").await;
        Self {
            client: Client::new(&weir),
            _weir: weir,
            replicas,
        }
    }

    async fn call(&self) {
        assert_eq!(self.client.call("a__echo").await.said(), "a/echo");
    }

    /// Starts a call, and says which replica has it.
    async fn hold(&self) -> (Pending, Exchange, usize) {
        let pending = self.client.call("a__hold").start();
        tokio::select! {
            call = self.replicas[0].held() => (pending, call, 0),
            call = self.replicas[1].held() => (pending, call, 1),
        }
    }

    /// Makes `count` calls that overlap. Returns how many calls each replica has had.
    async fn overlap(&self, count: usize) -> [usize; 2] {
        let mut calls = Vec::new();
        for _ in 0..count {
            calls.push(self.hold().await);
        }
        for (pending, call, _) in calls {
            call.say("done");
            assert_eq!(pending.answer().await.said(), "done");
        }
        self.calls()
    }

    fn calls(&self) -> [usize; 2] {
        self.replicas.each_ref().map(Upstream::calls)
    }
}
