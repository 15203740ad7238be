-- The shop's own database, which the extractor reads. Apply it to an empty one.
set client_encoding = 'UTF8';

create table customers (
    id integer primary key,
    name text not null,
    plan text not null,
    updated_at timestamptz not null default now()
);

create table orders (
    id integer primary key,
    customer_id integer not null references customers,
    amount numeric(12, 2) not null,
    note text,
    ordered_on date not null default current_date,
    updated_at timestamptz not null default now()
);

-- The extractor finds changes by updated_at, so every update has to move it.
create function touch() returns trigger language plpgsql as $$
begin
    new.updated_at = now();
    return new;
end
$$;
create trigger touch before update on customers for each row execute function touch();
create trigger touch before update on orders for each row execute function touch();

insert into customers values
    (1, 'Amélie Fournier', 'basic', '2024-06-01 09:00+00'),
    (2, 'Jürgen Groß', 'plus', '2024-06-02 10:30+00'),
    (3, 'Siobhán O''Connor', 'basic', '2024-06-03 11:45+00'),
    (4, 'Núñez, Hijos y Cía.', 'trade', '2024-06-04 08:15+00'),
    (5, '佐藤 花子', 'plus', '2024-06-05 23:59+00');

insert into orders values
    (1, 1, 49.80, null, '2024-06-10', '2024-06-10 09:15+00'),
    (2, 2, 1124.10, 'Heavy, so ring twice', '2024-06-10', '2024-06-10 11:42+00'),
    (3, 3, 13.05, null, '2024-06-11', '2024-06-11 16:05+00'),
    (4, 4, 268.92, 'Factura nº 2024/17', '2024-06-11', '2024-06-11 18:00+00'),
    (5, 1, 0.07, 'The "spare" filter', '2024-06-12', '2024-06-12 19:20+00'),
    (6, 5, 39.98, '贈り物です', '2024-06-13', '2024-06-13 07:48+00'),
    (7, 2, 21.00, null, '2024-06-13', '2024-06-13 10:02+00'),
    (8, 4, 26.80, null, '2024-06-14', '2024-06-14 15:37+00');
