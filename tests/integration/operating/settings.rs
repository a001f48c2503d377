//! Flags, variables and the file.

use std::net::{Ipv4Addr, TcpListener};

use tonic::Code;

use crate::support::{requests::*, *};

const SECRET: &str = "hunter2";

fn check() -> Launch {
    Launch::bare().arg("check")
}

#[track_caller]
fn assert_mentions(output: &str, mention: &str) {
    assert!(output.contains(mention), "no {mention:?} in: {output}");
}

/// A flag and a file key differ only in their dashes.
#[track_caller]
fn assert_names(output: &str, setting: &str) {
    assert_mentions(&output.replace('-', "_").to_lowercase(), setting);
}

#[tokio::test]
async fn a_flag_outranks_a_variable_which_outranks_the_file() {
    let redis = Redis::start(&[]).await;
    let plain = Tallybox::launch().flag("--redis-url", redis.url());
    let file = plain.clone().config("namespace = 'file'");
    let variable = file.clone().env("TALLYBOX_NAMESPACE", "variable");
    let flag = variable.clone().flag("--namespace", "flag");

    for (launch, stored) in [
        (plain, "default:k"),
        (file, "file:k"),
        (variable, "variable:k"),
        (flag, "flag:k"),
    ] {
        launch.start().await.client().ok(incr("k")).await;

        assert_eq!(
            redis.run::<Option<i64>>(("GET", stored)).await,
            Some(1),
            "{stored}"
        );
    }
}

#[tokio::test]
async fn a_variable_can_name_the_file() {
    let folder = Scratch::new();
    let launch = check().env(
        "TALLYBOX_CONFIG",
        folder.write("own.toml", "colour = 'red'"),
    );

    assert_mentions(&launch.fails_to_start().await, "colour");
}

#[tokio::test]
async fn a_variable_switches_off_what_the_file_switches_on() {
    let needs_an_authority = check().config("tls_client_optional = true");
    assert_names(&needs_an_authority.fails_to_start().await, "tls_client_ca");

    let (status, output) = needs_an_authority
        .env("TALLYBOX_TLS_CLIENT_OPTIONAL", "false")
        .run()
        .await;

    assert!(status.success(), "{output}");
}

#[tokio::test]
async fn an_unknown_flag_or_key_stops_the_start_with_its_name() {
    let launch = Tallybox::launch;
    let client = "[[clients]]\nname = 'a'\ntoken = 't'\nnamespaces = ['*']\naccess = 'read'";
    for launch in [
        launch().flag("--colour", "red"),
        launch().config("colour = 'red'"),
        launch().config("[colour]\nname = 'red'"),
        launch().config("[namespaces.a]\ncolour = 'red'"),
        launch().config(format!("{client}\ncolour = 'red'")),
    ] {
        assert_mentions(&launch.fails_to_start().await, "colour");
    }
}

#[tokio::test]
async fn a_malformed_value_stops_the_start_with_its_name() {
    for (setting, value) in [
        ("default_ttl", "soon"),
        ("default_ttl", "0s"),
        ("health_listen", "50051"),
        ("max_items", "many"),
        ("max_key_size", "big"),
        ("namespace", "a:b"),
        ("redis_url", ""),
        ("workers", "0"),
    ] {
        for launch in [
            Tallybox::launch().flag(&format!("--{}", setting.replace('_', "-")), value),
            Tallybox::launch().env(&format!("TALLYBOX_{}", setting.to_uppercase()), value),
            Tallybox::launch().config(format!("{setting} = '{value}'")),
        ] {
            assert_names(&launch.fails_to_start().await, setting);
        }
    }
}

#[tokio::test]
async fn unknown_variables_are_ignored() {
    let launch = Tallybox::launch()
        .env("TALLYBOX_PORT", "tcp://127.0.0.1:1")
        .env("TALLYBOX_SERVICE_HOST", "127.0.0.1");

    let deployment = Deployment::on_shared_redis(launch).await;

    assert_eq!(deployment.client().ok(incr("k")).await.value, 1);
}

#[tokio::test]
async fn a_missing_or_broken_file_is_refused_with_the_place() {
    let missing = check().flag("--config", "absent.toml");
    assert_mentions(&missing.fails_to_start().await, "absent.toml");

    let broken = check().config("workers = 1\n\nnamespace = ");
    assert_mentions(&broken.fails_to_start().await, "line 3");
}

#[tokio::test]
async fn files_work_as_editors_save_them() {
    let folder = Scratch::new();
    for (start, line_end) in [("", "\n"), ("", "\r\n"), ("\u{feff}", "\r\n")] {
        let token = folder.write("token", format!("{start}{SECRET}{line_end}"));
        let token_file = format!("token_file = '{}'", token.display());
        let lines = [
            "max_key_size = 4",
            "[[clients]]",
            "name = 'a'",
            &token_file,
            "namespaces = ['*']",
            "access = 'read'",
            "",
        ];
        let launch = Tallybox::launch().config(format!("{start}{}", lines.join(line_end)));

        let deployment = Deployment::on_shared_redis(launch).await;

        let client = deployment.client().with_token(SECRET);
        assert_past_limit(client.call(get("a long key")).await, "max_key_size");
    }
}

#[tokio::test]
async fn help_gives_each_setting_its_variable_and_default_but_no_secret() {
    let help = Launch::bare()
        .arg("--help")
        .env(
            "TALLYBOX_REDIS_URL",
            format!("unix:///absent?pass={SECRET}"),
        )
        .env("TALLYBOX_SENTINEL_PASSWORD", SECRET)
        .config(format!("redis_password_command = 'echo {SECRET}'"));

    let (status, output) = help.run().await;

    assert!(status.success(), "{output}");
    for mention in [
        "--listen",
        "TALLYBOX_LISTEN",
        "127.0.0.1:50051",
        "health",
        "check",
    ] {
        assert_mentions(&output, mention);
    }
    assert!(!output.contains(SECRET), "{output}");
}

#[tokio::test]
async fn a_refusal_to_start_never_quotes_a_secret() {
    let client = "[[clients]]\nname = 'a'\nnamespaces = ['*']\naccess = 'read'";
    for launch in [
        check().flag("--redis-url", format!("redis://:{SECRET}/@localhost")),
        check().env("TALLYBOX_REDIS_URL", format!("http://:{SECRET}@localhost")),
        check().flag("--redis-urll", format!("redis://:{SECRET}@localhost")),
        check().arg(format!("--redis-urll=redis://:{SECRET}@localhost")),
        check().arg(format!("redis://:{SECRET}@localhost")),
        check().config(format!("redis_url = redis://:{SECRET}@localhost")),
        check().config(format!("redis_urll = 'redis://:{SECRET}@localhost'")),
        check().config(format!("backends = ['redis://:{SECRET}@localhost']")),
        check().config(format!("clients = ['{SECRET}']")),
        check().config(format!("{client}\ntoken = '{SECRET}")),
        check().config(format!("{client}\ntoken = ['{SECRET}']")),
        check().config(format!("{client}\ntoken = '{SECRET}é'")),
    ] {
        let output = launch.fails_to_start().await;

        assert!(!output.contains(SECRET), "{output}");
    }
}

#[tokio::test]
async fn a_running_server_never_tells_a_secret() {
    let backend = Backend::standalone(&["--requirepass", SECRET]).await;
    let token = format!("{SECRET}-token");
    let launch = Tallybox::launch()
        .flag("--log-level", "trace")
        .config(client_table("a", &token, &["*"], "admin"));
    let deployment = Deployment::start(backend, launch).await;
    let client = deployment.client().with_token(&token);
    client.ok(incr("k")).await;

    let stranger = deployment.client().with_token(&format!("{SECRET}-wrong"));
    let refusal = stranger.call(get("k")).await.unwrap_err();
    deployment.backend.nodes[0].kill().await;
    let failure = client.call(get("k")).await.unwrap_err();
    let metrics = deployment.server.metrics().await;
    deployment.server.stop().await;

    assert_eq!(
        (refusal.code(), failure.code()),
        (Code::Unauthenticated, Code::Unavailable)
    );
    for told in [
        format!("{refusal:?}{failure:?}"),
        metrics,
        deployment.server.log(),
    ] {
        assert!(!told.contains(SECRET), "{told}");
    }
}

#[tokio::test]
async fn beyond_loopback_it_needs_clients_and_a_redis_of_its_own() {
    // The port is taken, so even a server that failed to refuse could not listen.
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let everywhere = format!("0.0.0.0:{}", taken.local_addr().unwrap().port());
    let exposed = Tallybox::launch().flag("--listen", everywhere);
    let url = Backend::shared(Topology::Standalone).await.url();

    let anonymous = exposed.clone().flag("--redis-url", url);
    assert_mentions(&anonymous.fails_to_start().await, "--allow-anonymous");

    let embedded = exposed.arg("--allow-anonymous");
    assert_mentions(&embedded.fails_to_start().await, "--redis-url");
}

#[tokio::test]
async fn anonymous_access_cannot_be_combined_with_clients() {
    let launch = Tallybox::launch()
        .arg("--allow-anonymous")
        .config(client_table("a", SECRET, &["*"], "read"));

    assert_mentions(&launch.fails_to_start().await, "--allow-anonymous");
}

#[tokio::test]
async fn a_port_in_use_stops_the_start_with_the_address() {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = taken.local_addr().unwrap().to_string();

    for flag in ["--listen", "--metrics-listen", "--health-listen"] {
        let launch = Tallybox::launch().flag(flag, &address);
        assert_mentions(&launch.fails_to_start().await, &address);
    }
}

#[tokio::test]
async fn check_accepts_good_settings_and_starts_nothing() {
    let folder = Scratch::new();
    let data = folder.path().join("data");
    let launch =
        check()
            .flag("--data-dir", &data)
            .config(client_table("a", SECRET, &["*"], "read"));

    let (status, output) = launch.run().await;

    assert!(status.success(), "{output}");
    assert!(!data.exists());
}

#[tokio::test]
async fn check_reads_the_files_that_the_settings_name() {
    let client =
        "[[clients]]\nname = 'a'\ntoken_file = 'absent'\nnamespaces = ['*']\naccess = 'read'";
    for launch in [
        check().config(client),
        check()
            .flag("--tls-cert", "absent")
            .flag("--tls-key", "absent"),
        check().flag("--envoy-limits", "absent"),
    ] {
        assert_mentions(&launch.fails_to_start().await, "absent");
    }
}
