//! `list`, `call` and `stats`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::process::Command;

use serde::{Deserialize, Serialize};
use spinrpc::{
    Bytes, Context, Error, Idle, Reply, Server, ServerBuilder, ServerInterceptor, Settings, Stream,
};

use crate::process::{Running, fails, json, spinrpc, succeeds};

on_each_fabric![serve_is_listed_called_and_watched];

fn call(address: &str, method: &str, arguments: &str) -> Command {
    let mut command = spinrpc(&format!("call {address} {method}"));
    command.arg(arguments);
    command
}

fn serve_is_listed_called_and_watched(address: &str) {
    let (_server, address) = Running::serve(spinrpc(&format!("serve {address}")));
    let listed = succeeds(spinrpc(&format!("list {address}")));
    assert!(
        listed.contains("    /// Returns the payload.\n    fn echo(payload: &[u8]) -> &[u8];\n"),
        "{listed}"
    );
    let listed = json(&succeeds(spinrpc(&format!("list {address} --json"))));
    assert_eq!(listed["services"][0]["methods"][1]["signature"], "add(a: i64, b: i64) -> i64");

    assert_eq!(succeeds(call(&address, "Echo.add", "[40, 2]")), "42\n");
    assert_eq!(
        succeeds(call(&address, "Echo.add", r#"{"b": -9223372036854775808, "a": 0}"#)),
        "-9223372036854775808\n"
    );
    assert_eq!(succeeds(call(&address, "Echo.echo", "[[0, 255]]")), "[0,255]\n");
    assert_eq!(succeeds(call(&address, "Echo.echo", r#"["h\n"]"#)), "[104,10]\n");

    let views = succeeds(spinrpc(&format!("stats {address} --json --interval 0.01 --count 2")));
    let worker = &json(views.lines().nth(1).unwrap())["workers"][0];
    assert_eq!(
        (&worker["methods"][0]["name"], &worker["methods"][0]["calls"]),
        (&"Echo.add".into(), &2.into())
    );
    assert_eq!(worker["registered_bytes"].as_u64() >= Some(408 << 10), address.starts_with("rdma"));
    let view = succeeds(spinrpc(&format!("stats {address}")));
    assert!(
        view.lines()
            .any(|line| line.ends_with("Echo.add") && line.split_whitespace().nth(1) == Some("2")),
        "{view}"
    );
}

#[derive(Serialize, Deserialize)]
enum Change {
    #[serde(alias = "Erase")]
    Clear,
    Set {
        owner: IpAddr,
        sizes: BTreeMap<u8, u128>,
        note: Option<String>,
    },
}

#[doc = "It \x1b[2J clears."]
#[spinrpc::service]
trait Zoo {
    fn change(&self, change: &Change, blob: Bytes) -> Result<(Change, usize), String>;
    #[wire(name = "greet", codec = "msgpack")]
    async fn hail(&self, #[wire(name = "who")] name: &str, times: Option<usize>) -> String;
    fn later(&self, reply: Reply<u8>);
    fn hoard(&self, _huge: Vec<Option<[[[u64; 32]; 32]; 8]>>) {}
    #[oneway]
    fn complain(&self, cx: &Context);
    fn count(&self) -> impl Stream<Item = u8>;
}

struct Keeper;

struct Empty;

impl Stream for Empty {
    type Item = u8;

    fn poll_next(
        self: std::pin::Pin<&mut Self>,
        _: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<u8>> {
        None.into()
    }
}

impl Zoo for Keeper {
    fn change(&self, change: &Change, blob: Bytes) -> Result<(Change, usize), String> {
        Ok((serde_json::from_str(&serde_json::to_string(change).unwrap()).unwrap(), blob.len()))
    }

    async fn hail(&self, name: &str, times: Option<usize>) -> String {
        name.repeat(times.unwrap_or(1))
    }

    fn later(&self, reply: Reply<u8>) {
        reply.send(7);
    }

    fn complain(&self, cx: &Context) {
        cx.fail(Error::application(1, "\x1b[31mno"));
    }

    fn count(&self) -> impl Stream<Item = u8> {
        Empty
    }
}

fn zoo(builder: ServerBuilder) -> (Server, String) {
    let builder =
        builder.service(|_| ZooServer::new(Keeper)).settings(Settings::new().idle(Idle::SLEEP));
    let server = builder.listen("tcp://127.0.0.1:0").start().unwrap();
    let address = server.addresses()[0].to_string();
    (server, address)
}

#[test]
fn json_goes_through_a_methods_own_types() {
    let (_server, address) = zoo(Server::builder().reflection(true));
    let set = r#"{"Set":{"owner":"::1","sizes":{"3":4},"note":null}}"#;
    for (method, arguments, result) in [
        ("change", &*format!("[{set}, [1, 2]]"), &*format!(r#"{{"Ok":[{set},2]}}"#)),
        ("change", r#"{"blob": "abc", "change": "Erase"}"#, r#"{"Ok":["Clear",3]}"#),
        ("greet", r#"{"who": "é\"", "times": 2}"#, r#""é\"é\"""#),
        ("greet", r#"["\u009b"]"#, r#""\u009b""#),
        ("later", "{}", "7"),
    ] {
        assert_eq!(
            succeeds(call(&address, &format!("Zoo.{method}"), arguments)).trim_end(),
            result
        );
    }
    for (method, arguments, cause) in [
        ("greet", "[", "the arguments are not JSON"),
        ("greet", "[]", "Zoo.greet: `who` is missing"),
        ("greet", "[1]", "`who`: invalid type: integer `1`"),
        ("greet", r#"["a", 1, 2]"#, "its arguments are (who, times), and 3 were given"),
        ("greet", r#"{"name": "a"}"#, "without `name`"),
        ("greet", "3", "give them as an array"),
        ("hail", "[]", "no method `Zoo.hail`; it has Zoo.change, Zoo.greet"),
        ("hoard", &format!("[[{}null]]", "null,".repeat(20_000)), "too much memory"),
        ("count", "[]", "it has a stream"),
        ("complain", "[]", r"\u{1b}[31mno"),
    ] {
        fails(call(&address, &format!("Zoo.{method}"), arguments), cause);
    }
    let listed = succeeds(spinrpc(&format!("list {address}")));
    assert!(
        listed.starts_with(r"/// It \u001b[2J clears.")
            && listed.contains("fn count() -> Stream<u8>;"),
        "{listed}"
    );
}

#[test]
fn reflection_is_opted_into_and_passes_the_accept_hook_and_interceptors() {
    let (_server, address) = zoo(Server::builder());
    for command in ["list {}", "stats {}", "call {} Zoo.later"] {
        fails(spinrpc(&command.replace("{}", &address)), "does not offer reflection");
    }

    struct Roles;
    impl ServerInterceptor for Roles {
        fn before(&self, cx: &Context) -> spinrpc::Result<()> {
            match (cx.metadata().text("role"), cx.method().service()) {
                (Some("admin"), _) | (Some("viewer"), "spinrpc.Reflection") => Ok(()),
                _ => Err(Error::application(403, "forbidden")),
            }
        }
    }
    let hook = |_: &_, hello: &[u8]| if hello == b"key" { Ok(()) } else { Err("no key".into()) };
    let (_server, address) =
        zoo(Server::builder().reflection(true).on_connect(hook).interceptor(|_| Roles));
    fails(spinrpc(&format!("list {address}")), "no key");
    fails(spinrpc(&format!("stats {address} --hello key")), "forbidden");
    succeeds(spinrpc(&format!("list {address} --hello key --metadata role=viewer")));
    fails(
        spinrpc(&format!("call {address} Zoo.later --hello key --metadata role=viewer")),
        "Zoo.later: forbidden",
    );
    assert_eq!(
        succeeds(spinrpc(&format!("call {address} Zoo.later --hello key --metadata role=admin"))),
        "7\n"
    );
}
