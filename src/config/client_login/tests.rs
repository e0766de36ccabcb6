//! Tests reading an administrator's login from `openrc` files, `clouds.yaml` and the environment.

use proptest::prelude::*;
use secrecy::ExposeSecret;

use super::*;
use crate::api::findings::quoted;
use crate::config::syntax::decode;

const PACKSTACK: &str = r"unset OS_SERVICE_TOKEN
    export OS_USERNAME=admin
    export OS_PASSWORD='a$b #c'
    export OS_REGION_NAME=RegionOne # ours
    export OS_AUTH_URL=http://192.0.2.10:5000/v3
    export PS1='[\u@\h \W(keystone_admin)]\$ '
export OS_PROJECT_NAME=admin
#export OS_PROJECT_NAME=demo
export OS_USER_DOMAIN_NAME=Default
export OS_ENDPOINT_TYPE=internalURL
";
const HORIZON: &str = r#"export OS_AUTH_URL=https://cloud.test
export OS_PROJECT_ID=1234
export OS_USERNAME="jo \"x\" \y"
if [ -z "$OS_USERNAME" ]; then unset OS_USERNAME; fi
read -sr OS_PASSWORD_INPUT
export OS_PASSWORD=$OS_PASSWORD_INPUT
"#;
const CLOUDS: &str = r#"clouds:
  dashboard:
    auth: {auth_url: "http://k:5000/v3", username: admin, user_domain_name: Default, project_name: admin}
    regions: [One, {name: Two, values: {auth: {auth_url: "http://two"}}}]
  provider:
    profile: example
    auth: {username: admin, password: own, project_name: admin}
  by-name:
    auth_type: v3applicationcredential
    auth: {auth_url: "http://k", username: admin, application_credential_name: ci, application_credential_secret: s}
"#;

fn environment(pairs: &[(&str, &str)]) -> Environment {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

fn no_terminal(_: &str) -> Option<String> {
    None
}

fn terminal(user: &str) -> Option<String> {
    Some(format!("typed by {user}"))
}

fn file(text: &str) -> (String, String) {
    ("f".into(), text.into())
}

fn openrc(text: &str, variables: &[(&str, &str)]) -> ClientLogin {
    ClientLogin::from_openrc("rc", text, &environment(variables)).unwrap()
}

fn in_clouds(name: &str, variables: &[(&str, &str)]) -> ClientLogin {
    ClientLogin::from_clouds(&[file(CLOUDS)], None, name, &environment(variables)).unwrap()
}

fn login(cloud: &Cloud) -> (&Identity, &str) {
    let Credentials::Password { user, password } = &cloud.credentials.value else { unreachable!() };
    (user, password.expose_secret())
}

fn password_of(admin: &ClientLogin, ask: fn(&str) -> Option<String>) -> String {
    admin.cloud(ask).map_or_else(|problem| problem.to_string(), |cloud| login(&cloud).1.into())
}

fn named(name: &str, domain: Domain) -> Identity {
    Identity::Name { name: name.into(), domain }
}

#[test]
fn packstacks_file_is_read_whatever_the_environment_says() {
    let cloud = openrc(PACKSTACK, &[("OS_PASSWORD", "other"), ("OS_REGION_NAME", "other")]).cloud(terminal).unwrap();
    assert_eq!(login(&cloud), (&named("admin", Domain::Name("Default".into())), "a$b #c"));
    assert_eq!(cloud.scope, Some(Scope::Project(named("admin", Domain::Id("default".into())))));
    assert_eq!((cloud.region.value.as_deref(), cloud.interface.value), (Some("RegionOne"), Interface::Internal));
}

#[test]
fn horizons_file_asks_on_a_terminal_and_else_takes_the_variable() {
    let bare = openrc(HORIZON, &[]);
    let after_another = openrc(HORIZON, &[("OS_PASSWORD", "left")]);
    assert_eq!(password_of(&bare, terminal), r#"typed by jo "x" \y"#);
    assert_eq!(password_of(&after_another, terminal), r#"typed by jo "x" \y"#);
    assert_eq!(password_of(&after_another, no_terminal), "left");
    assert!(password_of(&bare, no_terminal).starts_with("rc: there is no password. Run this on a terminal"));
}

#[test]
fn what_a_file_computes_comes_from_the_environment() {
    let text = "OS_AUTH_URL=http://k OS_USERNAME=$USER\nexport OS_PASSWORD=\"$(pass show cloud)\"";
    let problem = ClientLogin::from_openrc("rc", text, &Environment::new()).err().unwrap().to_string();
    assert!(problem.starts_with("rc:1: only a shell can work out OS_USERNAME. Source the file"), "{problem}");
    assert_eq!(password_of(&openrc(text, &[("OS_USERNAME", "jo"), ("OS_PASSWORD", "sourced")]), terminal), "sourced");
}

#[test]
fn every_variable_on_a_line_is_read() {
    for text in [
        "export OS_A=1 OS_B='2; $x'",
        "OS_A=1 OS_B=\"2; \\$x\" # OS_C=3",
        "export OS_A=1;export OS_B='2; $x';",
        "export OS_A=1 \\\r\n  OS_B=2\\;\\ \\$x\r\n",
        "declare -x OS_C=1\rexport OS_A=${OS_C} OS_B='2; $x'; unset OS_C; echo OS_D=4",
    ] {
        assert_eq!(openrc(text, &[]).values, environment(&[("a", "1"), ("b", "2; $x")]), "{text}");
    }
}

#[test]
fn a_file_from_windows_is_read_and_a_garbled_secret_is_not_sent() {
    let utf_16 = Vec::from_iter(format!("\u{feff}{PACKSTACK}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(password_of(&openrc(&decode(&utf_16), &[]), no_terminal), "a$b #c");
    let with = |latin_1: &[u8]| openrc(&decode(&[PACKSTACK.as_bytes(), latin_1].concat()), &[]);
    assert_eq!(password_of(&with(b"# caf\xe9"), no_terminal), "a$b #c");
    assert_eq!(
        password_of(&with(b"OS_PASSWORD=caf\xe9"), no_terminal),
        "rc: password is not UTF-8 text. Save it as UTF-8."
    );
}

#[test]
fn secure_yaml_completes_clouds_yaml() {
    let clouds = "clouds: {a: {verify: false, auth: {auth_url: 'https://k', user_id: u, password: old}}, b: {x: 1}}";
    let files = [clouds, "clouds: {a: {auth: {password: 1234}}}"].map(file);
    let other = environment(&[("OS_PASSWORD", "other")]);
    let cloud = ClientLogin::from_clouds(&files, None, "a", &other).unwrap().cloud(terminal).unwrap();
    assert_eq!((login(&cloud), cloud.insecure), ((&Identity::Id("u".into()), "1234"), true));
    let problem = ClientLogin::from_clouds(&files[..1], None, "c", &other).err().unwrap();
    assert_eq!(problem.to_string(), "f: it has no cloud \"c\". Name one of: a, b.");
}

#[test]
fn a_broken_or_empty_clouds_yaml_is_explained() {
    let problem =
        |text| ClientLogin::from_clouds(&[file(text)], None, "a", &Environment::new()).err().unwrap().to_string();
    assert!(problem("clouds:\n  a: {}\n\tb: {}\n").starts_with("f:3: this is not valid YAML"));
    assert_eq!(problem(""), "f: it has no cloud \"a\". Add it under the key clouds.");
}

#[test]
fn a_clouds_missing_password_comes_from_the_variable_or_else_the_terminal() {
    assert_eq!(password_of(&in_clouds("dashboard", &[("OS_PASSWORD", "set")]), terminal), "set");
    assert_eq!(password_of(&in_clouds("dashboard", &[]), terminal), "typed by admin");
}

#[test]
fn the_region_is_the_variables_or_else_the_first() {
    let region_and_url = |variables| {
        let cloud = in_clouds("dashboard", variables).cloud(terminal).unwrap();
        format!("{} {}", cloud.region.value.unwrap(), cloud.auth_url.value)
    };
    assert_eq!(region_and_url(&[]), "One http://k:5000/v3");
    assert_eq!(region_and_url(&[("OS_REGION_NAME", "Two")]), "Two http://two");
}

#[test]
fn a_clouds_own_values_override_its_profile() {
    let with =
        |profiles| ClientLogin::from_clouds(&[file(CLOUDS)], Some(&file(profiles)), "provider", &Environment::new());
    let profiles =
        "public-clouds: {example: {regions: [ams], auth: {auth_url: 'https://{region_name}.k', password: p}}}";
    let cloud = with(profiles).unwrap().cloud(no_terminal).unwrap();
    assert_eq!((cloud.auth_url.value.as_str(), login(&cloud).1), ("https://ams.k", "own"));
    let problem = with("public-clouds: {other: {}}").err().unwrap().to_string();
    assert!(problem.starts_with("f, cloud provider: its profile \"example\" cannot be found"), "{problem}");
}

#[test]
fn auth_type_chooses_among_the_secrets_that_are_there() {
    let left_over = [
        ("OS_AUTH_URL", "http://k"),
        ("OS_USERNAME", "admin"),
        ("OS_PASSWORD", "p"),
        ("OS_TOKEN", "t"),
        ("OS_APPLICATION_CREDENTIAL_NAME", "ci"),
        ("OS_APPLICATION_CREDENTIAL_SECRET", "s"),
    ];
    for (auth_type, outcome) in [
        ("v3password", "Ok(Password"),
        ("token", "Ok(Token"),
        ("v3applicationcredential", "Ok(NamedApplicationCredential"),
        ("", "Ok(NamedApplicationCredential"),
        ("v3oidcpassword", "auth_type: only password, token and"),
    ] {
        let admin =
            ClientLogin::from_environment(&environment(&[&left_over[..], &[("OS_AUTH_TYPE", auth_type)]].concat()));
        let chosen = format!("{:?}", admin.cloud(no_terminal).map(|cloud| cloud.credentials.value));
        assert!(chosen.contains(outcome), "{auth_type}: {chosen}");
    }
}

#[test]
fn an_application_credential_is_found_by_its_name_and_user() {
    let cloud = in_clouds("by-name", &[("OS_PASSWORD", "left")]).cloud(terminal).unwrap();
    let Credentials::NamedApplicationCredential { name, user, secret } = cloud.credentials.value else { panic!() };
    assert_eq!((&*name, user, secret.expose_secret()), ("ci", named("admin", Domain::Id("default".into())), "s"));
    assert_eq!(cloud.scope, None);
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn a_quoted_word_is_read_back(word in "[ -~é]{1,12}") {
        let read = openrc(&format!("export OS_A={0} OS_B={0}; # $note", quoted(&word)), &[]).values;
        prop_assert_eq!(read, environment(&[("a", &word), ("b", &word)]));
    }

    #[test]
    fn no_error_quotes_a_value(noise in r#"[ -~\n]{0,20}"#) {
        let text = format!("OS_PASSWORD=hunter2{noise}\nclouds: {{a: {{password: hunter2{noise}");
        let none = Environment::new();
        let from_openrc = ClientLogin::from_openrc("rc", &text, &none);
        let from_clouds = ClientLogin::from_clouds(&[file(&text)], None, "a", &none);
        for outcome in [from_openrc, from_clouds] {
            let problem = outcome.and_then(|login| login.cloud(no_terminal)).unwrap_err();
            prop_assert!(!problem.to_string().contains("hunter2"));
        }
    }
}
